"""The examples, on their real data."""

import json
import re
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


def test_the_fashion_pipeline_trains_plots_and_reruns_only_what_changed(project):
    check_fashion_pipeline(project)


def check_fashion_pipeline(project):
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


def check_finetuning(project):
    copy(project, "finetune.py")
    run = project.result("main", "--data", FASHION, "--samples", 768, "--epochs", 2)
    assert run["result"]["accuracy"] > 0.5
    assert "epoch 1: mean evaluation loss" in run["result"]["log"]


def check_keras(project):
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
