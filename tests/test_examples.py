"""The examples, on their real data."""

import json
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
pytestmark = pytest.mark.frameworks


@pytest.mark.stores
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_fashion_pipeline_trains_plots_and_reruns_only_what_changed(project):
    flow = Path(shutil.copy(EXAMPLES / "fashion_pipeline.py", project.dir / "flow.py"))
    args = "main", "--data", FASHION, "--hp.samples=6000"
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
