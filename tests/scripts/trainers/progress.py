"""Where the trainers here keep their checkpoints, and how tests and benchmarks follow them."""

import json
import os
import signal
import time

STEPS = int(os.environ.get("STEPS", 6))


def _place():
    return json.loads(os.environ.get("OARLOCK_CONTEXT", "{}"))


def directory():
    return os.environ.get("CHECKPOINTS") or str(__import__("oarlock").context().statedir)


def stepped(step, weight):
    """`step` counts from 1, and has just changed the weights."""
    attempt, rank = _place().get("attempt", 0), _place().get("rank", int(os.environ.get("RANK", 0)))
    with open(os.environ["PROGRESS"], "a") as file:
        file.write(f"{attempt} {rank} {os.getpid()} {step} {time.monotonic()} {float(weight)!r}\n")
    if (attempt, rank, str(step)) == (0, 1, os.environ.get("KILL_AT")):
        os.kill(os.getpid(), signal.SIGKILL)
