"""`ls`, `show`, and the directory that they read."""

import json
import stat

import pytest


@pytest.fixture
def two_runs(project):
    project.write("good.py", "print('fine')")
    project.write("bad.py", "raise ValueError('\\x1b]0;title\\x07')")
    project.launch("good.py")
    project.launch("--nproc-per-node=2", "bad.py", status=1)
    return json.loads(project.run("oarlock", "ls", "--json").out)


def test_ls_lists_the_newest_first(project, two_runs):
    assert [(run["name"], run["status"]) for run in two_runs] == [
        ("bad.py", "failed"),
        ("good.py", "succeeded"),
    ]
    header, first, rest = project.run("oarlock", "ls", "-n1").out.splitlines()
    assert header.split() == ["RUN", "STATUS", "STARTED", "TOOK", "JOBS", "CACHED", "NAME"]
    assert first.split()[:2] + first.split()[-3:] == [two_runs[0]["run"], "failed", "1", "0", "bad.py"]
    assert "1 older" in rest


def test_show_has_the_documented_shape_and_takes_any_kind_of_id(project, two_runs):
    run = project.show()
    [job] = run["jobs"]
    [attempt] = job["attempts"]
    assert (run["result"], job["task"], job["status"], job["cached"]) == (None, "bad.py", "failed", False)
    assert attempt["world_size"] == 2
    assert attempt["failure"].keys() >= {"kind", "rank", "node", "message"}
    for name in "last", run["run"], run["run"][:8], job["id"]:
        assert project.show(name) == run
    assert "\x1b" not in project.run("oarlock", "show", "last").out


@pytest.mark.parametrize(
    ("args", "message"),
    [(["show", "nope"], 'no run matches "nope"'), (["logs", "last", "--rank=2"], "there is no rank 2")],
)
def test_asking_for_what_is_not_there_is_a_wrong_call(project, two_runs, args, message):
    assert message in project.run("oarlock", *args, status=2).err


def test_looking_creates_no_store(project):
    assert json.loads(project.run("oarlock", "ls", "--json").out) == []
    assert not (project.dir / ".oarlock").exists()


def test_the_store_is_private_ignored_and_at_the_projects_root(project):
    script = project.write("deep/down/train.py", "")
    project.launch("train.py", "--token=hunter2", cwd=script.parent, env={"OARLOCK_SECRET": "hunter2"})
    store = project.dir / ".oarlock"
    assert stat.S_IMODE(store.stat().st_mode) == 0o700
    assert (store / ".gitignore").read_text() == "*\n"
    assert not any(b"hunter2" in file.read_bytes() for file in store.rglob("*") if file.is_file())


def test_a_store_of_another_format_is_refused(project, two_runs):
    (project.dir / ".oarlock/format").write_text("99\n")
    for command in ["ls"], ["launch", "good.py"]:
        assert "has format 99" in project.run("oarlock", *command, status=2).err


def test_torn_files_are_read_as_far_as_they_go_and_damage_is_named(project, two_runs):
    before = project.show(two_runs[1]["run"])
    [run] = (project.dir / ".oarlock/runs").glob(f"*{two_runs[1]['run']}")
    [journal] = run.glob("journals/*")
    for file in journal, *run.glob("logs/*"):
        with file.open("ab") as torn:
            torn.write(b'{"time')
    assert project.show(two_runs[1]["run"]) == before
    assert project.run("oarlock", "logs", two_runs[1]["run"]).out == "fine\n"
    for file in journal, run / "summary.json":
        file.write_text("rubbish\n")
    listing = project.run("oarlock", "ls")
    assert f"{journal.stem} is damaged at line 1" in listing.err
    assert two_runs[0]["run"] in listing.out
    project.run("oarlock", "rm", two_runs[1]["run"])
    assert project.run("oarlock", "ls").err == ""
