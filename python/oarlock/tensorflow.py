"""For the ranks of a `TensorFlow` gang."""

import importlib
import json
import os

from oarlock._errors import Fatal


def serve() -> None:
    """Has a worker or a parameter server run the chief's operations until the job ends. On other ranks it returns.

    It is the first line of a task that uses `ParameterServerStrategy`.
    """
    if "TF_CONFIG" not in os.environ or "OARLOCK_CONTEXT" not in os.environ:
        raise RuntimeError("serve() is for a task whose gang is an oarlock.TensorFlow(...)")
    config = json.loads(os.environ["TF_CONFIG"])
    role, index = config["task"]["type"], config["task"]["index"]
    if role == "worker" and "chief" not in config["cluster"]:
        raise Fatal("workers that serve need a chief to give them work; use TensorFlow(chief=1, ...)")
    if role in ("worker", "ps"):
        from oarlock._rank import interpreter

        tf = importlib.import_module("tensorflow")
        server = tf.distribute.Server(config["cluster"], role, index, protocol="grpc")
        interpreter.current.send("serving")
        server.join()
