"""Records that are damaged and still JSON get past the syntax, to the code that believes them."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from fuzzing import altered, assert_clean, chances, forker, garbled

RUN = "286d1859b909"
READERS = {
    "models/line/1": ["models", "models line:best", "models line:1 --get got", "gc --dry-run"],
    f"runs/*{RUN}/checkpoints/*/0/*2/manifest.json": [f"get {RUN} got --checkpoint"],
    f"runs/*{RUN}/journals/*": [
        f"show {RUN}",
        f"show {RUN}-train",
        f"get {RUN} got",
        f"metrics {RUN}",
        "gc --dry-run",
    ],
}


@pytest.fixture
def store(project):
    with tarfile.open(Path(__file__).with_name("stored") / "format-1.tar.gz") as archive:
        archive.extractall(project.dir, filter="data")
    return project.dir / ".oarlock"


@pytest.fixture
def cases(project):
    with forker(project) as cases:
        yield cases


def broken(file, data, chance):
    if chance.random() < 0.2:
        return garbled(data, chance)
    records = data.splitlines() if file.parent.name == "journals" else [data]
    at = chance.randrange(len(records))
    records[at] = json.dumps(altered(json.loads(records[at]), chance)).encode()
    return b"\n".join(records) + b"\n"


@pytest.mark.parametrize("pattern", READERS, ids=["model", "manifest", "journal"])
def test_no_altered_record_crashes_its_readers(project, store, cases, pattern):
    def read(case):
        shutil.rmtree(project.dir / "got", ignore_errors=True)
        return [((command, case), cases.oarlock(*command.split())) for command in READERS[pattern]]

    # There is then no older checkpoint to fall back on.
    shutil.rmtree(next(store.glob("runs/*/checkpoints/*/0/checkpoint-00000001")))
    endings = read("whole")
    assert {ended.status for _, ended in endings} == {0}
    for file in sorted(store.glob(pattern)):
        whole = file.read_bytes()
        for seed, chance in enumerate(chances(25)):
            file.write_bytes(broken(file, whole, chance))
            endings += read((file.name, seed))
        file.write_bytes(whole)
    assert_clean(endings)


def test_long_names_in_a_model_s_record_are_shown(store, cases):
    record = json.loads((file := store / "models/line/1").read_bytes())
    record["name"] = record["about"]["graph"]["layers"][0]["name"] = "a" * 70_000
    file.write_text(json.dumps(record))
    for words in ["models"], ["models", "line:1"]:
        assert record["name"] in cases.oarlock(*words).out


def test_a_journal_that_is_cut_anywhere_is_read_up_to_its_last_whole_line(store, cases):
    def show(file, data):
        file.write_bytes(data)
        ended = cases.oarlock("show", RUN, "--json")
        assert (ended.status, ended.err) == (0, "")
        return json.loads(ended.out)

    for file in sorted(store.glob(f"runs/*{RUN}/journals/*")):
        whole = file.read_bytes()
        for chance in chances(15):
            cut = whole[: chance.randrange(len(whole))]
            assert show(file, cut) == show(file, cut[: cut.rfind(b"\n") + 1])
        file.write_bytes(whole)


def test_a_checkpoint_of_a_newer_format_is_not_passed_over(store, cases):
    [file] = store.glob("runs/*/checkpoints/*/0/*2/manifest.json")
    file.write_text('{"format": 2}')
    ended = cases.oarlock("get", RUN, "--checkpoint")
    assert (ended.status, ended.err.count("\n")) == (2, 1)
    assert "has format 2, and this Oarlock reads 1" in ended.err


def test_no_command_touches_a_store_of_a_newer_format(project, store, cases):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in store.rglob("*")}

    project.flow("main = ol.task(print)")
    (store / "format").write_text("2\n")
    before = contents()
    on_a_run = "show", "logs", "metrics", "stacks", "get", "wait", "cancel", "resume", "rm"
    others = (
        "ls",
        "models",
        "models line --rm",
        "gc --cache",
        "ui --port=0",
        "launch flow.py",
        "run flow.py main",
    )
    for command in [*(f"{name} {RUN}" for name in on_a_run), *others]:
        ended = cases.oarlock(*command.split())
        assert (ended.status, ended.err.count("\n")) == (2, 1), (command, ended)
        assert "has format 2" in ended.err, command
    assert contents() == before
