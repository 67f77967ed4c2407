"""Oarlock installed in each way that users have, outside the checkout. Building from source takes minutes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN

ROOT = Path(__file__).parents[1]
FLOW = """
    @ol.task(gang=ol.Torch(nodes=2, procs_per_node=2), retries=1, cache=True)
    def train(lr: float) -> float:
        assert ol.context().attempt, "once"
        ol.log(lr=lr)
        return lr * ol.context().world_size

    @ol.workflow
    def main(rates: list[float]) -> float:
        return max(train.map(rates))
"""


def wheel(_):
    [found] = ROOT.glob("dist/*.whl")
    assert re.search(r"-cp311-abi3-manylinux_2_\d+_", found.name)
    return found


def sdist(directory):
    subprocess.run([BIN / "maturin", "sdist", "--out", directory], cwd=ROOT, check=True)
    return next(directory.glob("*.tar.gz"))


def git(_):
    return f"git+file://{ROOT}"


@pytest.mark.parametrize("source", [wheel, sdist, git])
@pytest.mark.usually("wheel")
def test_a_workflow_runs_in_a_clean_environment(project, source):
    """`OTHER_PYTHON` names an interpreter to try in place of this one."""
    own = project.base / "venv/bin"
    subprocess.run([os.environ.get("OTHER_PYTHON", sys.executable), "-m", "venv", own.parent], check=True)
    # The libraries need not be compiled again.
    env = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target")}
    subprocess.run([own / "pip", "install", "--quiet", source(project.base)], env=env, check=True)
    project.env["PATH"] = f"{own}:/usr/bin:/bin"
    project.flow(FLOW)
    assert project.result("main", "--rates", 0.1, 0.01)["result"] == 0.4
    assert [job["cached"] for job in project.result("main", "--rates", 0.1, 0.2)["jobs"]] == [True, False]
    project.write("where.py", "import oarlock; print(oarlock.__file__)")
    assert project.launch("--nproc-per-node=2", "where.py").out.count(str(own.parent)) == 2
