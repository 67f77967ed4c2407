"""Times Oarlock beside its peers. `docs/performance.md` describes the method and holds the figures."""

import argparse
import os
import platform
from importlib.metadata import version

from checkpoints import coordinator, kills, saving
from frameworks import frameworks
from growth import growth
from launching import imports, memory, ray_train, recovery, start, step_time
from pods import kubernetes
from slurm import slurm
from training import epoch, loading, prepared, table_memory
from watching import logging, web_page
from workflows import chain, fan, hand_over, listing


def main() -> None:
    benchmarks = {
        each.__name__: each
        for each in (
            recovery,
            start,
            ray_train,
            memory,
            step_time,
            imports,
            chain,
            fan,
            hand_over,
            listing,
            loading,
            epoch,
            table_memory,
            prepared,
            saving,
            kills,
            coordinator,
            frameworks,
            logging,
            web_page,
            growth,
            slurm,
            kubernetes,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=benchmarks,
        default=[name for name in benchmarks if name not in ("slurm", "kubernetes")],
    )
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    os.environ["BENCH_DEVICE"] = args.device

    cpus = len(os.sched_getaffinity(0))
    print(f"{cpus} CPUs, {args.device}, Python {platform.python_version()}, PyTorch {version('torch')}\n")
    print("| | Oarlock | Beside | Ratio (target) | Met |\n|---|---|---|---|---|", flush=True)
    for name in args.only:
        for *cells, met in benchmarks[name](args.trials):
            print("|", " | ".join(map(str, cells)), "|", "yes" if met else "no", "|", flush=True)


if __name__ == "__main__":
    main()
