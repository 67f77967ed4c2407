"""Trains `ddp.py` on two nodes of two ranks through an SDK, and notes when the result is in the caller's hands."""

import sys
import time
from pathlib import Path


def train(progress: str, steps: int) -> int:
    import ddp

    ddp.main(progress, steps)
    return steps


def train_under_submitit(progress: str, steps: int) -> int:
    import submitit

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    return train(progress, steps)


def main(subject: str, progress: str, steps: int) -> None:
    if subject == "task":
        import oarlock as ol

        ol.task(train, gang=ol.Torch(2, 2))(progress, steps)
    else:
        import submitit

        executor = submitit.SlurmExecutor("submitit")
        executor.update_parameters(nodes=2, ntasks_per_node=2, cpus_per_task=1)
        job = executor.submit(train_under_submitit, progress, steps)
        while subject == "polled" and not job.done():
            time.sleep(0.01)
        job.results()
    Path("result").write_text(str(time.monotonic()))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
