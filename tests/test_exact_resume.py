"""A run that is killed ends as one that is not, at the same size and at others."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_strategies import STRATEGIES, named

pytestmark = pytest.mark.frameworks

SCRIPT = Path(__file__).parent / "scripts/resumable.py"


def train(project, ranks, options, **how):
    project.forget_notes()
    flags = "--nproc-per-node", ranks, "--max-restarts", len(options.get("kills", []))
    return project.launch(*flags, SCRIPT, json.dumps(options), env={"PYTHONPATH": str(project.dir)}, **how)


def ends(project):
    last = {note["rank"]: (note["weights"], note["history"]) for note in project.notes("end")}
    return [last[rank] for rank in sorted(last)]


def weights(project):
    return torch.load(project.dir / "weights.pt")


@pytest.mark.parametrize(
    "options",
    [
        # Each takes a minute. ZeRO 2 saves what ZeRO 1 does, and ZeRO 0 is resumed at other sizes below.
        *(each for each in STRATEGIES if each.get("stage") not in (0, 2)),
        {"strategy": "ddp", "accumulate": 2, "precision": "fp16", "workers": 2},
        {"strategy": "horovod", "op": "adasum"},
    ],
    ids=named,
)
@pytest.mark.usually("ddp", "fsdp", "deepspeed-3", "horovod")
def test_killed_at_any_moment_it_ends_with_the_same_bits(project, options):
    train(project, 3, options)
    unbroken = ends(project)
    draw = random.Random(named(options))
    # An epoch has 6 steps, so the second strikes between an epoch's last batch and its end.
    kills = [
        (draw.randrange(3), 4, -1),
        (draw.randrange(3), 12, -1),
        (draw.randrange(3), 14, draw.random() / 50),
    ]
    train(project, 3, options | {"every": 1, "kills": kills})
    assert ends(project) == unbroken
    assert unbroken[0][1]["epochs"] == [0, 1, 2]
    attempts = project.attempts()
    assert [each["failure"] and each["failure"]["rank"] for each in attempts] == [
        *(kill[0] for kill in kills),
        None,
    ]
    assert [each["training"]["restored_from"] for each in attempts] == [None, "memory", "memory", "memory"]
    if "accumulate" in options:
        assert all(each["training"]["first_step"] % 2 == 0 for each in attempts)
    else:
        project.oarlock("get", "last", "out")
        torch.testing.assert_close(
            load_file(project.dir / "out/model.safetensors"), weights(project), atol=0, rtol=0
        )


@pytest.mark.parametrize("strategy", STRATEGIES[:4], ids=named)
@pytest.mark.usually("ddp", "fsdp")
def test_at_other_sizes_each_sample_is_still_served_once(project, strategy):
    options = strategy | {"plain": True, "epochs": 2}
    train(project, 1, {"plain": True, "epochs": 2})
    expected, steps = weights(project), []
    for ranks, stop_at in (4, 2), (2, 7), (3, None):
        train(project, ranks, options | {"path": "kept", "every": 1, "stop_at": stop_at})
        steps += project.notes("step")
    for epoch in 0, 1:
        assert sorted(each for step in steps if step["epoch"] == epoch for each in step["ids"]) == list(
            range(67)
        )
    torch.testing.assert_close(weights(project), expected, atol=1e-5, rtol=0)


def test_zero_refuses_another_size_at_once(project):
    options = {"strategy": "deepspeed", "stage": 1, "path": "kept", "every": 1, "stop_at": 2}
    train(project, 2, options)
    assert (
        "saved by 2 ranks, and cannot be divided among 1"
        in train(project, 1, options | {"kills": [[9, 9, 0]]}, status=1).err
    )
    assert len(project.attempts()) == 1
    assert not project.notes("step")
