"""Real training in real pods."""

import json
import re
from pathlib import Path

import pytest
from harness import BIN
from test_examples import FASHION, copy

pytestmark = [pytest.mark.kubernetes, pytest.mark.frameworks]


def test_training_ends_with_the_same_bits_after_its_first_pod_is_evicted(project, cluster):
    text = (Path(__file__).parent / "scripts/resumable.py").read_text()
    # It idles in its fifth step, for as long as it takes an eviction to come.
    hold = 'while history["steps"] == 5 and place.attempt == 0 and "hold" in sys.argv: checkpoints.step()\n        '
    project.write("train.py", text.replace("checkpoints.step()\n", f"{hold}checkpoints.step()\n"))
    project.launch("--on=local", "--nproc-per-node=2", "train.py", "{}")
    unbroken = {note["rank"]: note["weights"] for note in project.notes("end")}
    project.forget_notes()
    run = project.start("oarlock", "launch", "--nnodes=2", "train.py", "{}", "hold")
    project.notes("step", 2, step=5)
    cluster.evict(f"{project.show()['jobs'][0]['kubernetes_job']}-0")
    run.finish()
    assert {note["rank"]: note["weights"] for note in project.notes("end", 2)} == unbroken
    first, second = project.attempts()
    assert (first["failure"]["kind"], second["training"]["restored_from"]) == ("preempted", "store")
    assert len(project.notes("step", rank=0)) == 18


def test_the_fashion_pipeline_trains_plots_and_reruns_only_what_changed(project, cluster):
    flow = copy(project, "fashion_pipeline.py")
    args = "main", "--data", FASHION, "--hp.steps=50"
    first = project.result(*args)
    assert first["result"]["trained"]["accuracies"][-1] > 0.7
    [attempt] = first["jobs"][0]["attempts"]
    assert (attempt["world_size"], attempt["starts"][0]["mode"]) == (2, "forked")
    flow.write_text(flow.read_text().replace('marker="o"', 'marker="s"'))
    second = project.result(*args)
    assert [(job["cached"], job["miss"]) for job in second["jobs"]] == [
        (True, []),
        (False, ["function plot changed"]),
    ]

    project.oarlock("get", "last", "out")
    assert (project.dir / "out/accuracy.png").read_bytes().startswith(b"\x89PNG")
    check = """
        import flow, torch
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        flow.network().load_state_dict(torch.load("out/weights.pt"))
        print([event.value for event in EventAccumulator("out/tensorboard").Reload().Scalars("test accuracy")])
    """
    logged = json.loads(project.run("python", project.write("check.py", check)).out)
    assert logged == pytest.approx(first["result"]["trained"]["accuracies"])


def test_finetuning_follows_its_job_and_deletes_it(project, cluster):
    models = BIN.parent / "models"
    variables = {"HF_HOME": str(models), "HF_HUB_OFFLINE": "1"}
    cluster.profile(pod={"serviceAccountName": "oarlock"}, shared=[models], variables=variables, keep=1)
    copy(project, "finetune.py")
    run = project.result("main", "--data", FASHION, "--samples", 768, "--epochs", 2)
    assert run["result"]["accuracy"] > 0.5
    assert "epoch 1: mean evaluation loss" in run["result"]["log"]


def test_keras_trains_on_a_chief_and_a_worker(project, cluster):
    copy(project, "keras_fashion.py")
    args = "main", "--data", FASHION, "--hp.steps=50"
    assert project.result(*args)["result"]["accuracy"] > 0.6
    # The loss is summed over the workers, so two that trained apart would each print their own.
    losses = [
        re.findall(r" loss: (\S+)", project.oarlock("logs", "last", "--rank", rank).out) for rank in (0, 1)
    ]
    assert (len(losses[0]), losses[0]) == (2, losses[1])
    assert project.result(*args)["jobs"][0]["cached"]
    project.oarlock("get", "last", "out")
    assert (project.dir / "out/model/saved_model.pb").exists()
