"""Workflows, jobs side by side, and tasks that submit tasks."""

import json
import os
import pty
import re
import signal
import termios

import pyte
import pytest
from harness import until

pytestmark = pytest.mark.stores
ONE_CPU = "taskset", "-c", str(min(os.sched_getaffinity(0)))


def test_python_and_oarlock_run_behave_alike(project):
    project.flow(
        """
        class Pair(typing.NamedTuple):
            low: int
            high: int
        @ol.task(cache=True)
        def scale(x: int, by: int = 2) -> int:
            probe.ran("scale")
            return x * by
        @ol.task(cache=True)
        def spread(values: list[int]) -> Pair:
            probe.ran("spread")
            return Pair(min(values), max(values))
        @ol.workflow
        def inner(n: int) -> list[int]:
            return scale.map(range(n), by=10)
        @ol.workflow(name="study", experiment="widths")
        def main(n: int = 3) -> dict[str, Pair]:
            values = inner(n)
            while values[-1] < 50:
                values.append(scale(values[-1]))
            return {"found": spread.submit([*values, scale.options(name="last").submit(-1)])}
        if __name__ == "__main__":
            print(main())
        """
    )
    plain = project.run("python", "flow.py")
    assert plain.out == "{'found': Pair(low=-2, high=80)}\n"
    assert project.ran() == ["scale"] * 6 + ["spread"]
    first = project.show()
    assert (first["name"], first["experiment"], first["result"]) == (
        "study",
        "widths",
        {"found": {"low": -2, "high": 80}},
    )
    assert sorted(job["task"] for job in first["jobs"]) == ["last"] + ["scale"] * 5 + ["spread"]
    assert project.oarlock("run", "flow.py", "main").out == plain.out
    assert project.ran() == []
    assert [(run["job_count"], run["cached_count"]) for run in project.runs()] == [(7, 7), (7, 0)]
    assert project.oarlock("ls", "--experiment=other", "--json").out == "[]\n"
    assert re.search(
        r"oarlock: spread started\noarlock: spread succeeded in .*\noarlock: run \w+ succeeded", plain.err
    )
    assert "\x1b" not in plain.err


def test_nested_workflows_take_and_give_results_also_from_threads(project):
    project.flow(
        """
        import collections, concurrent.futures
        square = ol.task(lambda x: x * x)
        @ol.workflow
        def inner(x: int) -> dict[str, list[int]]:
            assert x in (4, 9)
            found = collections.defaultdict(list)
            found["squares"].append(square.submit(x))
            return found
        @ol.workflow
        def main():
            both = concurrent.futures.ThreadPoolExecutor().map(inner, [square.submit(2), square.submit(3)])
            return sum(found["squares"][0] for found in both)
        """
    )
    run = project.result("main")
    assert (run["result"], len(run["jobs"]), len(project.runs())) == (97, 4, 1)


@pytest.mark.parametrize(
    ("how", "words"),
    [("raise ValueError('a bug')", "ValueError: a bug"), ("sys.exit('too low')", "exited: too low")],
)
def test_a_workflows_own_failure_is_told_at_once_and_outlasts_an_interrupt(project, how, words):
    project.flow(
        f"""
        slow = ol.task(lambda: probe.note("up") or probe.wait_for("never"))
        @ol.workflow
        def main():
            slow.submit()
            probe.wait_for_notes("up", 1)
            {how}
        """
    )
    run = project.start("oarlock", "run", "flow.py", "main")
    until(lambda: words in run.err and "waiting for 1 running job" in run.err, lambda: run.err)
    run.process.terminate()
    run.finish(143)
    assert (project.show()["status"], words in project.show()["error"]) == ("failed", True)


def test_map_keeps_order_zips_and_raises_the_first_failure_after_all_have_run(project):
    project.flow(
        """
        @ol.task
        def divide(a: int, b: int, *, plus: int = 0) -> float:
            probe.ran("divide")
            return a / b + plus
        print(divide.map([8, 6, 4], iter([1, 2]), plus=1), divide.map([], []))
        try:
            divide.map([1, 2, 3], [1, 0, 1])
        except ol.TaskFailed as failed:
            print(repr(failed.__cause__), ol.Job(failed.job_id).status)
        """
    )
    assert (
        project.run("python", "flow.py").out
        == "[9.0, 4.0] []\nZeroDivisionError('division by zero') failed\n"
    )
    assert len(project.ran()) == 5
    assert [run["status"] for run in project.runs()] == ["failed", "succeeded"]


SIDE_BY_SIDE = """
    @ol.task
    def meet(count: int):
        probe.note("in", gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), threads=os.environ.get("OMP_NUM_THREADS"))
        probe.wait_for("go")
    @ol.workflow
    def main(count: int, resources: dict):
        meet.options(resources=ol.Resources(**resources)).map([count] * count)
"""


@pytest.mark.parametrize(
    ("resources", "at_once"),
    [
        ("{}", 1),
        ("{cpu: 250m}", 4),
        ("{cpu: 64}", 1),
        ("{cpu: 100m, memory: 900Ti}", 1),
        ("{cpu: 100m, gpu: 1}", 3),
    ],
)
def test_jobs_run_side_by_side_within_the_machine(project, resources, at_once):
    project.flow(SIDE_BY_SIDE)
    command = "oarlock", "run", "flow.py", "main", "--count=5", "--resources", resources
    run = project.start(*ONE_CPU, *command, env={"CUDA_VISIBLE_DEVICES": "4,5,GPU-c"})
    notes = project.notes("in", at_once)
    statuses = lambda: sorted(job["status"] for job in project.show()["jobs"])  # noqa: E731
    until(lambda: statuses() == ["pending"] * (5 - at_once) + ["running"] * at_once, statuses, 20)
    project.write("go", "")
    run.finish()
    if "gpu" in resources:
        assert sorted(note["gpus"] for note in notes) == ["4", "5", "GPU-c"]
    assert notes[0]["threads"] == (None if resources == "{}" else "1")


def test_a_task_whose_gpus_are_missing_runs_on_the_cpu_and_says_so_once(project):
    project.flow(SIDE_BY_SIDE)
    project.write("go", "")
    done = project.oarlock(
        "run", "flow.py", "main", "--count=3", "--resources.gpu=2", env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    assert done.err.count("lacks the GPUs that meet asks for, so it runs on the CPU") == 1
    assert [note["gpus"] for note in project.notes("in")] == [""] * 3


@pytest.mark.parametrize(
    "wait", ["job.result()", "poll(job)", "list(job.logs(follow=True)) and job.result()"]
)
def test_tasks_that_wait_for_tasks_never_deadlock(project, wait):
    project.flow(
        f"""
        def poll(job):
            while job.status != "succeeded":
                pass
            return job.result()
        @ol.task(resources=ol.Resources(cpu=64, memory="900Ti", gpu=1))
        def tree(depth: int) -> int:
            print("at", depth)
            jobs = [tree.submit(depth - 1) for _ in range(2 if depth else 0)]
            return 1 + sum({wait} for job in jobs)
        """
    )
    assert project.result("tree", "--depth=2", env={"CUDA_VISIBLE_DEVICES": "0"})["result"] == 7


def test_a_job_that_a_task_submits_exists_once_and_outlives_it(project):
    project.flow(
        """
        @ol.task
        def child(x: int) -> int:
            probe.ran("child")
            probe.wait_for("go")
            print("child says", x)
            return x
        @ol.task(gang=ol.Torch(nodes=2, procs_per_node=2), retries=1)
        def parent() -> ol.Job:
            job = child.submit(7)
            if ol.context().attempt == 0:
                raise KeyError
            return job
        @ol.task
        def follow(job: ol.Job, _: int | None = None) -> list[str]:
            open("go", "w").close()
            return list(job.logs(follow=True))
        @ol.task
        def take(job: ol.Job, value: int) -> int:
            result = job.result()
            job.delete()
            return result + value
        @ol.workflow
        def main():
            job = parent()
            assert job.status in ("pending", "running")
            return follow(job), take(job, job)
        """
    )
    run = project.result("main")
    assert run["result"] == [["child says 7"], 14]
    assert project.ran() == ["child"]
    assert [job["task"] for job in run["jobs"]] == ["parent", "follow", "take"]
    assert "child says" not in project.oarlock("logs", "last").out


FAILING = """
    @ol.task
    def bad():
        raise ValueError("no good")
    @ol.task
    def use(x):
        probe.ran("use")
    @ol.workflow
    def main(how: str):
        job = bad.submit()
        if how == "wait":
            return job.wait()
        if how == "pass":
            return use(job)
        if how == "raise":
            job.wait()
            raise LookupError("the workflow's own")
"""


@pytest.mark.parametrize("how", ["ignore", "pass"])
def test_a_failure_fails_the_run_and_is_reported_as_the_cause(project, how):
    project.flow(FAILING)
    done = project.oarlock("run", "flow.py", "main", "--how", how, status=1)
    run, report = project.show(), done.err[done.err.index("error: ") :]
    assert re.match(r"error: bad failed: rank 0 on \S+ raised ValueError\n", report)
    assert f"resume: oarlock resume {run['run']}" in report
    assert (run["status"], f"error: {run['error']}\n", project.ran()) == ("failed", report, [])
    assert "ValueError: no good" in project.oarlock(*re.search("logs: +oarlock (.*)", report)[1].split()).out


def test_a_failure_that_the_workflow_has_seen_is_its_own_business(project):
    project.flow(FAILING)
    assert project.result("main", "--how=wait")["result"] == "failed"
    done = project.oarlock("run", "flow.py", "main", "--how=raise", status=1)
    assert re.findall(r'File ".*/(.*)"', done.err.partition("error: main raised")[2]) == ["flow.py"]
    assert "LookupError: the workflow's own" in project.oarlock("show", "last").out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_running_and_queued_jobs(project, number):
    project.flow(SIDE_BY_SIDE)
    command = *ONE_CPU, "oarlock", "run", "flow.py", "main", "--count=3", "--resources={}"
    run = project.start(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    project.notes("in", 1)
    run.process.send_signal(number)
    run.finish(128 + number)
    assert project.processes() == []
    shown = project.show()
    assert [shown["status"], *(job["status"] for job in shown["jobs"])] == ["cancelled"] * 4


def test_jobs_share_a_fork_server_and_nothing_else(project):
    project.write("state.py", "seen = []")
    project.flow(
        """
        import json, state
        @ol.task
        def look(name: str):
            state.seen.append(name)
            json.marks = getattr(json, "marks", 0) + 1
            os.environ["LEAK"] = os.environ.get("LEAK", "") + "x"
            json.left_open = open(name, "w")
            json.left_open.write("flushed")
            return state.seen, json.marks, os.environ["LEAK"], os.environ.get("MODE"), os.path.basename(os.getcwd()), hash("server")
        @ol.workflow
        def main():
            first = look("a"), look("b")
            os.environ["MODE"] = "later"
            os.mkdir("below"), os.chdir("below")
            return *first, look("c")
        """
    )
    a, b, c = project.result("main")["result"]
    assert [a[:5], b[:5], c[:5]] == [
        [["a"], 1, "x", None, "project"],
        [["b"], 1, "x", None, "project"],
        [["c"], 1, "x", "later", "below"],
    ]
    assert a[5] == b[5] != c[5]
    assert (project.dir / "a").read_text() == "flushed"


def test_a_job_runs_the_source_as_it_was_when_the_run_began(project):
    for name in "seen", "unseen", "deleted":
        project.write(f"{name}.py", "VALUE = 1")
    project.flow(
        """
        @ol.task
        def read():
            import importlib, seen
            return seen.VALUE, *(importlib.import_module(name).VALUE for name in ("unseen", "deleted"))
        @ol.workflow
        def main():
            for name in "seen", "unseen":
                open(f"{name}.py", "w").write("VALUE = 2")
            os.remove("deleted.py")
            return read()
        """
    )
    assert project.result("main")["result"] == [1, 1, 1]


def test_logs_name_their_job(project):
    project.flow(
        """
        @ol.task(gang=ol.Torch(procs_per_node=2))
        def pair():
            print("rank", ol.context().rank, end="")
        @ol.task
        def single(x):
            print(x)
        @ol.workflow
        def main():
            pair(), single("a"), single("b")
        """
    )
    assert project.oarlock("run", "flow.py", "main").out == "[pair] rank 0\n[single] a\n[single #2] b\n"
    lines = sorted(project.oarlock("logs", "last").out.splitlines())
    assert lines == ["[pair rank 0] rank 0", "[pair rank 1] rank 1", "[single #2] b", "[single] a"]
    assert project.oarlock("logs", "last-pair", "--rank=1").out == "rank 1\n"
    last = json.loads(project.oarlock("logs", "last", "--json").out)[-1]
    assert project.oarlock("logs", last["job"]).out == f"{last['text']}\n"
    assert "matches several" in project.oarlock("show", "last-single", status=2).err


def test_a_terminal_shows_a_live_table_below_the_output(project):
    project.flow(
        """
        @ol.task
        def quick(x):
            pass
        @ol.task
        def slow():
            for line in range(30):
                print("line", line)
            print("50%", end="\\r")
            probe.wait_for("go")
            print("100%")
        @ol.workflow
        def main():
            quick.map(range(3))
            slow()
            print("the workflow's own line")
        """
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    run = project.start(
        "oarlock", "run", "flow.py", "main", stdout=theirs, stderr=theirs, env={"TERM": "xterm"}
    )
    screen = pyte.Screen(80, 24)
    stream = pyte.ByteStream(screen)

    def shows(pattern):
        stream.feed(os.read(ours, 1 << 16))
        return re.search(pattern, "\n".join(line.rstrip() for line in screen.display).rstrip())

    while not shows(
        r"\[slow\] line 29\n\[slow\] 50%\nTASK +TOOK +STATUS\nquick +\S+ +3 succeeded\nslow +\S+ +running$"
    ):
        assert run.process.poll() is None
    project.write("go", "")
    run.finish()
    os.write(theirs, b"end")
    while not shows("end$"):
        pass
    assert re.search(
        r"line 29\n\[slow\] 100%\nthe workflow's own line\nTASK.*\nquick.*\nslow +\S+ +succeeded\noarlock: run \w+ succeeded",
        "\n".join(line.rstrip() for line in screen.display),
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import itertools; ol.task(print).map(itertools.count())", "a run can have 200000 jobs"),
        ("@ol.task\ndef down(): down()\ndown()", "tasks can submit tasks 32 deep"),
        ("ol.task(len)(bytes((1 << 30) + 1))", "len(): it takes more than 1 GiB besides its arrays"),
        (
            "with open('huge.py', 'w') as file: file.truncate(257 << 20)\n@ol.task\ndef uses(): import huge\nuses()",
            "huge.py, the task's source is larger than 256 MiB",
        ),
        # Links are followed, so a thousand of them to a thousand files are a million.
        (
            "os.makedirs('top'); os.makedirs('leaf')\nfor n in range(1000):\n"
            "    open(f'leaf/{n}', 'w').close(); os.symlink('../leaf', f'top/{n}')\nol.task(str)(ol.Dir('top'))",
            "top holds more than 1000000 files",
        ),
    ],
    ids=["jobs", "depth", "value", "source", "files"],
)
def test_past_a_limit_the_refusal_is_clear(project, body, message):
    project.flow(body)
    assert message in project.run("python", "flow.py", status=1).err
