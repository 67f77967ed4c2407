"""`--detach`, `--dry-run`, `wait`, `cancel`, `rm`, `gc`, and a `Job` in another process."""

import json
import re
import time

import pytest
from harness import is_gone, until

pytestmark = pytest.mark.stores

WAITING = """
    @dataclasses.dataclass
    class Score:
        value: float
    @ol.task(cache=True)
    def make(size: int) -> ol.File:
        probe.ran("make")
        (path := ol.context().workdir / "data.txt").write_text("x" * size)
        return ol.File(path)
    @ol.task
    def slow(file: ol.File) -> Score:
        print("slow waits")
        probe.note("slow")
        probe.wait_for("go")
        return Score(len(file.read_text()))
    @ol.workflow
    def main(size: int = 1234) -> Score:
        print("the workflow speaks")
        return slow(make(size))
"""


def detach(project, *args):
    # Through pipes, which would stay open if anything in the background held them.
    command = "sh", "-c", 'set -e; id=$(oarlock "$@" 2>&1 | tail -n 1); echo $id', "-", *args
    return project.run(*command).out.strip()


def test_a_detached_run_is_followed_and_waited_for(project):
    project.flow(WAITING)
    run = detach(project, "run", "--detach", "flow.py", "main")
    assert project.show(run)["status"] == "running"
    follower = project.start("oarlock", "logs", "-f", run)
    until(
        lambda: sorted(follower.out.splitlines()) == ["[slow] slow waits", "the workflow speaks"],
        lambda: follower.out,
    )
    assert "has not ended" in project.oarlock("rm", run, status=2).err
    assert "`oarlock wait`" in project.oarlock("get", run, status=2).err
    project.write("go", "")
    assert json.loads(project.oarlock("wait", run, "--json").out)["result"] == {"value": 1234}
    follower.finish()
    assert (
        "--size must be int"
        in project.oarlock("run", "--detach", "flow.py", "main", "--size=big", status=2).err
    )


@pytest.mark.parametrize(
    "command", [("run", "--detach", "flow.py", "main"), ("launch", "--detach", "script.py")]
)
def test_cancel_stops_a_run_from_elsewhere(project, command):
    project.flow(WAITING)
    project.write("script.py", "import probe; probe.note('slow'); probe.wait_for('go')")
    run = detach(project, *command)
    [note] = project.notes("slow", 1)
    assert project.oarlock("cancel", run).out == f"{run} was cancelled\n"
    assert is_gone(note["pid"])
    assert "was cancelled" in project.oarlock("wait", run, status=1).err
    assert "had ended already" in project.oarlock("cancel", run).out


def test_a_job_goes_on_after_its_submitter_and_is_steered_from_another_process(project):
    project.flow(
        WAITING + "    if __name__ == '__main__': print(slow.submit(make(5)).id, slow.submit(make(6)).id)"
    )
    kept, dropped = re.search(
        r"(?m)^(\w+-\w+) (\w+-\w+)$", project.run("sh", "-c", "python flow.py 2>&1 | cat").out
    ).groups()
    project.notes("slow", 2)
    other = f"""
        import oarlock as ol, pytest
        kept, dropped = ol.Job({kept[:17]!r}), ol.Job({dropped[:12]!r})
        assert (kept.id, kept.status, next(kept.logs(follow=True))) == ({kept!r}, "running", "slow waits")
        dropped.cancel()
        pytest.raises(ol.Cancelled, dropped.result)
        dropped.delete()
        pytest.raises(ol.OarlockError, ol.Job, dropped.id)
        open("go", "w").close()
        print(kept.wait(), kept.result(), repr(kept.logs()))
    """
    assert (
        project.run("python", project.write("other.py", other)).out
        == "succeeded Score(value=5) 'slow waits\\n'\n"
    )


def test_a_dry_run_says_what_would_run_and_leaves_nothing(project):
    project.flow(WAITING)
    project.write("go", "")
    assert "make would run on one process" in project.oarlock("run", "--dry-run", "flow.py", "main").out
    assert (project.ran(), project.runs(), project.store.sizes("blobs")) == ([], [], {})
    project.result("main")
    plan = project.result("main", "--dry-run")
    assert [(job["task"], job["cached"]) for job in plan["jobs"]] == [("make", True), ("slow", False)]
    assert "  input size changed" in project.oarlock("run", "--dry-run", "flow.py", "make", "--size=1").out
    assert (
        "would run flow.py on 1 node of 3 ranks"
        in project.launch("--dry-run", "--nproc-per-node=3", "flow.py").out
    )
    project.flow(
        "@ol.workflow\ndef main():\n    job = ol.task(print).submit()\n    while job.status == 'pending': pass",
        "poll.py",
    )
    assert "print would run" in project.oarlock("run", "--dry-run", "poll.py").out
    assert (project.ran(), len(project.runs())) == (["make"], 1)


def gc(project, *options):
    return json.loads(project.oarlock("gc", "--json", *options).out)


def sizes(project):
    return sorted(size for size in project.store.sizes("blobs").values() if size % 1111 == 0)


def test_gc_frees_only_what_no_run_and_no_cached_result_needs(project):
    project.flow(WAITING)
    project.write("go", ""), project.write("input.txt", "y" * 2222)
    project.result("main", "--size=1111"), project.result("slow", "--file=input.txt")
    assert (gc(project)["blobs"], sizes(project)) == (0, [1111, 2222])
    project.oarlock("rm", *(run["run"] for run in project.runs()))
    assert (project.runs(), gc(project, "--dry-run")["bytes"] >= 2222, sizes(project)) == (
        [],
        True,
        [1111, 2222],
    )
    gc(project)
    assert sizes(project) == [1111]
    assert project.result("main", "--size=1111")["jobs"][0]["cached"]
    assert (
        gc(project, "--cache")["cache_entries"],
        gc(project, "--older-than=1d")["runs"],
        sizes(project),
    ) == (1, 0, [1111])
    assert gc(project, "--older-than=0s")["runs"] == 1
    assert [project.store.sizes(kind) for kind in ("blobs", "runs", "pins", "views")] == [{}] * 4


def test_gc_is_safe_while_runs_reuse_what_it_is_about_to_remove(project):
    project.flow(
        """
        @ol.task(cache=True)
        def make(n: int) -> ol.File:
            (path := ol.context().workdir / "data.txt").write_text(str(n) * 1000)
            return ol.File(path)
        @ol.task
        def read(file: ol.File) -> str:
            return file.read_text()[0]
        main = ol.workflow(lambda: [read.submit(make.submit(n)) for n in range(6)])
        """
    )
    collector = project.start("sh", "-ec", "while [ ! -e stop ]; do oarlock gc --cache; done")
    for _ in range(6):
        assert project.result("main")["result"] == list("012345")
        project.oarlock("rm", "last")
    project.write("stop", "")
    assert any(", 0 blobs" not in line.replace(" and", ",") for line in collector.finish().out.splitlines())


def test_a_writer_waits_for_a_gc_that_has_doomed_its_blob(project):
    project.flow(WAITING)
    project.write("go", "")
    project.result("main", "--size=1111")
    project.oarlock("rm", "last")
    [blob] = (key for key, size in project.store.sizes("blobs").items() if size == 1111)
    elsewhere = {"space": "another machine", "pid": 1, "start_ticks": 1}
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    project.store.write(
        "gc/1", json.dumps({"collector": elsewhere, "time": now, "blobs": [blob.split("/")[-1]]}).encode()
    )
    project.store.move_to_another_machine()
    run = project.start("oarlock", "run", "--json", "flow.py", "main", "--size=1111")
    until(lambda: project.store.sizes("pins"), "the run to pin the cached result")
    project.store.delete(blob), project.store.delete("gc/1")
    assert json.loads(run.finish().out)["result"] == {"value": 1111}
    assert project.ran() == ["make", "make"]
