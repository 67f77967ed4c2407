"""Each archive in `stored/` is a project whose store an earlier version wrote. None may change, and all must open."""

import json
import tarfile
from pathlib import Path

import pytest


@pytest.mark.frameworks
def test_format_1_opens_whole(project):
    from safetensors.numpy import load_file

    with tarfile.open(Path(__file__).with_name("stored") / "format-1.tar.gz") as archive:
        archive.extractall(project.dir, filter="data")
    project.oarlock("gc")
    script, cached, first = project.runs()
    assert [(run["name"], run["status"]) for run in (script, cached, first)] == [
        ("broken.py", "failed"),
        ("main", "succeeded"),
        ("main", "succeeded"),
    ]
    assert (first["experiment"], cached["cached_count"]) == ("fixture", 1)
    assert "ValueError: broken" in project.show(script["run"])["error"]

    (job,) = project.show(first["run"])["jobs"]
    assert [(each["failure"] or {}).get("kind") for each in job["attempts"]] == ["signal", None]
    assert (
        project.oarlock("logs", first["run"], "--rank=1", "--attempt=1").out
        == "[train] step 2\n[train] step 3\n"
    )
    (loss,) = json.loads(project.oarlock("metrics", cached["run"], "--json").out)
    assert (loss["steps"], loss["values"]) == ([0, 1, 2, 3], [0, 1, 12, 13])
    project.oarlock("get", first["run"], "result")
    assert (project.dir / "result/notes.txt").read_text() == "trained"
    project.oarlock("get", first["run"], "weights", "--checkpoint")
    assert load_file(next((project.dir / "weights").rglob("*.safetensors")))["weight"].tolist() == [[4]]

    project.write(
        "read.py",
        f"""
        import torch, oarlock as ol
        from oarlock.torch import Checkpointer

        result = ol.Job({job["id"]!r}).result()
        assert result["model"].weight.item() == ol.load_model("line:best").weight.item() == 4
        assert result["plain"] == [(1, 2.5), {{"a"}}, None] and result["array"].tolist() == [0, 1, 2]
        model, state = torch.nn.Linear(1, 1, bias=False), {{}}
        assert Checkpointer(model=model, state=state, path="best").restore().metadata == {{"why": "best"}}
        assert (model.weight.item(), state) == (4, {{"done": 4}})
        """,
    )
    project.run("python", "read.py")
