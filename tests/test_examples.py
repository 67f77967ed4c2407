"""The demo. The other examples run on the clusters, in test_slurm.py and test_kubernetes_training.py."""

import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
pytestmark = pytest.mark.frameworks


def test_the_demo_survives_its_kill(project):
    assert "bit for bit" in project.run("python", EXAMPLES / "survive.py").out
    failed, resumed = project.show()["jobs"][-1]["attempts"]
    assert (failed["failure"]["rank"], resumed["training"]["first_step"]) == (3, 70)


def copy(project, example):
    if not FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    for name in "fashion_files.py", "fashion_mnist.py":
        shutil.copy(EXAMPLES / name, project.dir)
    return Path(shutil.copy(EXAMPLES / example, project.dir / "flow.py"))
