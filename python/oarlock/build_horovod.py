"""Builds Horovod from its source against the installed PyTorch, and installs it: `python -m oarlock.build_horovod`.

It needs g++ and make, takes a few minutes, and uses Gloo in place of MPI. Set HOROVOD_GPU_OPERATIONS=NCCL for GPUs.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.28.1"
# PyTorch's headers need C++20, and define some symbols in every object.
_FOR_PYTORCH = """
set_target_properties(${PYTORCH_TARGET_LIB} PROPERTIES CXX_STANDARD 20)
target_link_options(${PYTORCH_TARGET_LIB} PRIVATE -Wl,--allow-multiple-definition)
"""
_SWITCHES = "WITH_PYTORCH", "WITH_GLOO", "WITHOUT_MPI", "WITHOUT_TENSORFLOW", "WITHOUT_MXNET"


def _pip(*arguments: object, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True, env=env)


def build(work: Path, wheels: Path) -> Path:
    # Horovod's own build files are too old for CMake 4, and it imports `pkg_resources`.
    _pip("install", "--target", tools := work / "tools", "cmake<4", "setuptools<80", "wheel")
    env = os.environ | {f"HOROVOD_{switch}": "1" for switch in _SWITCHES}
    env |= {
        "PYTHONPATH": str(tools),
        "PATH": f"{tools}/cmake/data/bin:{env['PATH']}",
        "MAKEFLAGS": f"-j{len(os.sched_getaffinity(0))}",
    }
    _pip(
        "download",
        "--no-deps",
        "--no-binary=horovod",
        "--no-build-isolation",
        "--dest",
        work,
        f"horovod=={VERSION}",
        env=env,
    )
    with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extractall(work, filter="data")
    with (work / f"horovod-{VERSION}/horovod/torch/CMakeLists.txt").open("a") as recipe:
        recipe.write(_FOR_PYTORCH)
    # Debugging information is slow to make, and large.
    setup = work / f"horovod-{VERSION}/setup.py"
    setup.write_text(setup.read_text().replace("RelWithDebInfo", "Release"))
    _pip(
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--wheel-dir",
        wheels,
        work / f"horovod-{VERSION}",
        env=env,
    )
    return next(wheels.glob(f"horovod-{VERSION}-*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m oarlock.build_horovod", description=__doc__)
    parser.add_argument(
        "--wheels", type=Path, metavar="DIR", help="keep the wheel there, for machines without a compiler"
    )
    wheels = parser.parse_args().wheels
    with tempfile.TemporaryDirectory() as work:
        _pip("install", build(Path(work), wheels or Path(work)))


if __name__ == "__main__":
    main()
