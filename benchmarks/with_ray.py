"""`ddp.py` under Ray Train. Its arguments are the ranks, the restarts, and then those of `ddp.py`."""

import os
import sys
import time

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

ranks, restarts, script, progress, steps = sys.argv[1:]


def train() -> None:
    sys.path.insert(0, os.path.dirname(script))
    import ddp

    ddp.main(progress, int(steps))
    time.sleep(3600)


ray.init(num_cpus=int(ranks), include_dashboard=False, _node_ip_address="127.0.0.1")
TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=int(ranks)),
    run_config=RunConfig(storage_path=os.getcwd(), failure_config=FailureConfig(int(restarts))),
).fit()
