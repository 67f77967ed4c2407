"""Real training in real pods."""

from pathlib import Path

import pytest
from harness import BIN
from test_examples import check_fashion_pipeline, check_finetuning, check_keras

pytestmark = [pytest.mark.kubernetes, pytest.mark.frameworks]


def test_training_ends_with_the_same_bits_after_its_first_pod_is_evicted(project, cluster):
    text = (Path(__file__).parent / "scripts/resumable.py").read_text()
    # It idles in its fifth step, for as long as it takes an eviction to come.
    hold = 'while history["steps"] == 5 and place.attempt == 0 and "hold" in sys.argv: checkpoints.step()\n        '
    project.write("train.py", text.replace("checkpoints.step()\n", f"{hold}checkpoints.step()\n"))
    project.launch("--on=local", "--nproc-per-node=2", "train.py", "{}")
    unbroken = project.notes("end")[0]["weights"]
    project.forget_notes()
    run = project.start("oarlock", "launch", "--nnodes=2", "train.py", "{}", "hold")
    project.notes("step", 2, step=5)
    cluster.evict(f"{project.show()['jobs'][0]['kubernetes_job']}-0")
    run.finish()
    assert [note["weights"] for note in project.notes("end")] == [unbroken] * 2
    first, second = project.attempts()
    assert (first["failure"]["kind"], second["training"]["restored_from"]) == ("preempted", "store")
    assert len(project.notes("step", rank=0)) == 18


def test_the_fashion_pipeline(project, cluster):
    check_fashion_pipeline(project)


def test_keras(project, cluster):
    check_keras(project)


def test_finetuning(project, cluster):
    models = BIN.parent / "models"
    variables = {"HF_HOME": str(models), "HF_HUB_OFFLINE": "1"}
    cluster.profile(pod={"serviceAccountName": "oarlock"}, shared=[models], variables=variables, keep=1)
    check_finetuning(project)
