"""The limits of `docs/reference.md`. Those of a run, a value, a `Dir` and source are in `test_workflows.py`."""

import json

import pytest
from fuzzing import forker
from test_damaged_stores import limit_memory


def test_metrics_up_to_the_limits_are_kept_and_others_refused(project):
    project.write(
        "train.py",
        """
        import oarlock as ol
        def attempt(**numbers):
            try:
                ol.log(**numbers)
            except ValueError as error:
                print(error)
        attempt(**{"é" * 100: 1}, step=2**53 - 1)
        attempt(**{"é" * 100 + "x": 1})
        attempt(loss=1, step=2**53)
        attempt(**{f"name{number}": 1 for number in range(9999)})
        attempt(extra=1)
        """,
    )
    long_name, step, count = project.launch("train.py", preexec_fn=limit_memory).out.splitlines()
    assert "1 to 200 bytes" in long_name
    assert "below 2**53" in step
    assert "10000 names, and extra is one more" in count
    steps = {
        curve["name"]: curve["steps"]
        for curve in json.loads(project.oarlock("metrics", "last", "--json").out)
    }
    assert (len(steps), steps["é" * 100]) == (10_000, [2**53 - 1])


def test_a_long_traceback_keeps_both_ends(project):
    project.write("train.py", "raise ValueError('begins ' + 'é' * 40_000 + ' ends')")
    project.launch("train.py", status=1)
    detail = project.failure()["detail"]
    assert len(detail.encode()) < 17 << 10
    assert "begins é" in detail
    assert detail.endswith("é ends")
    assert "é" * 40_000 in project.oarlock("logs", "last").out


def test_nodes_and_ranks(project):
    project.flow(
        "def gang(**size): return ol.task(gang=ol.Torch(**size))(lambda: 1)\nwide, deep = gang(nodes=16_385), gang(procs_per_node=1025)"
    )
    project.launch("--dry-run", "--nnodes=16384", "--nproc-per-node=1024", "flow.py")
    assert "from 1 to 16384" in project.launch("--dry-run", "--nnodes=16385", "flow.py", status=2).err
    for name in "wide", "deep":
        assert "1024" in project.oarlock("run", "flow.py", name, status=1, preexec_fn=limit_memory).err


def test_jobs_in_an_export(project):
    project.flow("one = ol.task(abs)\n@ol.workflow\ndef main(): one.map(range(10**12))")
    ended = project.oarlock("compile", "flow.py", "main", "--to=graph", status=2, preexec_fn=limit_memory)
    assert "an export can have 10000 jobs" in ended.err


@pytest.mark.frameworks
def test_a_model_s_metadata():
    import oarlock as ol
    import torch

    with pytest.raises(ValueError, match="metadata may take 1 MiB"):
        ol.save_model(torch.nn.Identity(), "net", metadata={"notes": "x" * (1 << 20)})


@pytest.fixture
def configure(project):
    def configure(name, text):
        (project.dir / name).write_text(text)
        return cases.oarlock("run", "--dry-run", "flow.py", "main", "--config", name)

    project.flow("@ol.workflow\ndef main(a): pass")
    with forker(project) as cases:
        yield configure


FORMS = {"c.yaml": "a: %s", "c.json": '{"a": %s}', "c.toml": "a = %s"}


@pytest.mark.parametrize("name", FORMS)
def test_a_config_file_s_levels(configure, name):
    assert configure(name, FORMS[name] % ("[" * 48 + "]" * 48)).status == 0
    assert "nested 48 deep" in configure(name, FORMS[name] % ("[" * 49 + "]" * 49)).err
    endless = configure(name, FORMS[name] % ("[" * 100_000 + "]" * 100_000))
    assert (endless.status, endless.is_clean) == (2, True)


@pytest.mark.parametrize("name", FORMS)
def test_a_config_file_of_millions_of_values_is_refused(configure, name):
    ended = configure(name, FORMS[name] % f"[{'1,' * 8_000_000}1]")
    assert (ended.status, ended.is_clean) == (2, True), ended.err[-999:]
    assert "pass data as a File" in ended.err


def test_anchors_within_anchors_take_little_memory(configure):
    ended = configure("c.yaml", "a: " + "&a [" * 47 + "1," * 400_000 + "]" * 47)
    assert (ended.status, ended.is_clean) == (2, True), ended.err[-999:]
    assert "stand for more than 32 MiB" in ended.err
