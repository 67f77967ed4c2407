"""Runs that outlive their driver, and `resume`."""

import contextlib
import json
import random
import signal

import psutil
import pytest
from harness import is_gone, until

pytestmark = pytest.mark.stores

STEPS = """
    @dataclasses.dataclass
    class Start:
        value: int
    @ol.task
    def first(start: Start) -> int:
        probe.ran("first")
        return start.value + 1
    @ol.task(gang=ol.Torch(nodes=2))
    def second(x: int) -> int:
        if ol.context().is_main:
            probe.ran("second")
        probe.note("second")
        probe.wait_for("go")
        print("second is done")
        return x * 10
    @ol.task
    def third(x: int) -> int:
        probe.ran("third")
        return x + 3
    @ol.workflow
    def main(start: Start = Start(0)) -> int:
        return third(second(first(start)))
    if __name__ == "__main__":
        main(Start(4))
"""


def kill(run, whom):
    caller = psutil.Process(run.pid)
    below = caller.children(recursive=True)
    driver = caller.children()
    victims = {"caller": [caller], "driver": driver, "both": [*driver, caller], "all": [caller, *below]}[whom]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
    run.process.wait()
    until(lambda: all(is_gone(victim.pid) for victim in victims), "the victims to die")


def resume(project, status=0):
    return json.loads(project.oarlock("resume", "last", "--json", status=status).out)


def edit(project, old, new):
    file = project.dir / "flow.py"
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("whom", ["caller", "driver", "both"])
def test_resume_picks_up_a_job_that_is_still_running(project, whom):
    project.flow(STEPS)
    run = project.start("python", "flow.py")
    ranks = [note["pid"] for note in project.notes("second", 2)]
    assert "is still running" in project.oarlock("resume", "last", status=2).err
    kill(run, whom)
    resumed = project.start("oarlock", "resume", "last")
    until(lambda: "second is still running, and is picked up" in resumed.err, lambda: resumed.err)
    assert not any(map(is_gone, ranks))
    project.write("go", "")
    assert resumed.finish().out == "53\n"
    assert project.ran() == ["first", "second", "third"]
    shown = project.show()
    assert (shown["status"], shown["resumed"], len(project.runs())) == ("succeeded", 1, 1)
    assert [(job["status"], job["cached"], len(job["attempts"])) for job in shown["jobs"]] == [
        ("succeeded", False, 1)
    ] * 3


def test_a_job_that_finishes_with_nobody_watching_is_not_repeated(project):
    project.flow(STEPS)
    run = project.start("oarlock", "run", "flow.py", "main", "--start.value=1")
    project.notes("second", 2)
    kill(run, "both")
    project.write("go", "")
    assert "oarlock resume" in project.oarlock("wait", "last", status=1).err
    assert project.oarlock("logs", "last-second", "--rank=1").out == "second is done\n"
    project.assert_nothing_left()
    project.store.move_to_another_machine()
    assert (resume(project)["result"], project.ran()) == (23, ["first", "second", "third"])


def test_a_job_that_died_with_everything_else_gets_another_attempt(project):
    project.flow(STEPS)
    run = project.start("python", "flow.py", env={"TMPDIR": str(project.base)})
    project.notes("second", 2)
    until(
        lambda: [len(job["attempts"]) for job in project.show()["jobs"]] == [1, 1],
        "the attempt to be recorded",
    )
    kill(run, "all")
    assert [job["status"] for job in project.show()["jobs"]] == ["succeeded", "failed"]
    project.write("go", "")
    shown = resume(project)
    assert [attempt["attempt"] for attempt in shown["jobs"][1]["attempts"]] == [0, 1]
    assert (shown["result"], project.ran()) == (53, ["first", "second", "second", "third"])


@pytest.mark.parametrize("seed", range(6))
def test_a_kill_at_any_moment_repeats_no_job(project, seed):
    project.flow(
        """
        @ol.task(resources=ol.Resources(cpu=0.5))
        def step(n: int, before: int) -> int:
            probe.ran(str(n))
            return n + before
        @ol.workflow
        def main() -> int:
            total = 0
            for n in range(0, 40, 4):
                total = sum(step.map(range(n, n + 3), before=total)) % 1000
                total = step(n + 3, total)
            probe.wait_for("go")
            return total
        """
    )
    rng, expected = random.Random(seed), 0
    for n in range(0, 40, 4):
        expected = (3 * n + 3 + 3 * expected) % 1000 + n + 3
    command = "run", "flow.py", "main"
    for count in sorted(rng.sample(range(1, 40), 3)):
        run = project.start("oarlock", *command)
        until(lambda run=run: " begins" in run.err or " resumes" in run.err, lambda run=run: run.err)
        project.notes("ran", count)
        kill(run, rng.choice(["caller", "both"]))
        command = "resume", "last"
    project.write("go", "")
    assert resume(project)["result"] == expected
    assert project.ran() == sorted(map(str, range(40)))


def test_resume_runs_todays_code_and_only_what_it_changes(project):
    project.flow(STEPS.replace("x + 3", "x / 0"))
    project.write("go", "")
    project.run("python", "flow.py", status=1)
    assert resume(project, status=1)["status"] == "failed"
    assert project.ran() == ["first", "second", "third", "third"]
    edit(project, "x / 0", "x + 3")
    assert (resume(project)["result"], project.ran()) == (53, ["third"])
    edit(project, "x * 10", "x * 100")
    shown = resume(project)
    assert (shown["result"], project.ran()) == (503, ["second", "third"])
    assert shown["jobs"][1]["miss"] == ["its code or inputs have changed since it finished"]
    assert [len(shown["jobs"]), len(shown["earlier_jobs"]), project.runs()[0]["status"]] == [
        3,
        1,
        "succeeded",
    ]


def test_a_running_job_whose_code_has_changed_is_stopped_and_run_again(project):
    project.flow(STEPS)
    run = project.start("python", "flow.py")
    ranks = [note["pid"] for note in project.notes("second", 2)]
    kill(run, "both")
    edit(project, 'probe.wait_for("go")', "pass")
    assert resume(project)["result"] == 53
    assert all(map(is_gone, ranks))


NESTED = """
    @ol.task
    def child(n: int) -> int:
        probe.ran(f"child {n}")
        if os.path.exists("broken"):
            raise OSError
        return n
    @ol.task(gang=ol.Torch(procs_per_node=2))
    def parent() -> int:
        first = child(1)
        probe.note("parent")
        probe.wait_for("go")
        return first + child(2)
    @ol.task
    def starter() -> ol.Job:
        return child.submit(3)
    waits = ol.workflow(lambda: parent())
    leaves = ol.workflow(lambda: starter().result())
"""


def test_ranks_that_have_lost_their_driver_still_submit_each_job_once(project):
    project.flow(NESTED)
    run = project.start("oarlock", "run", "flow.py", "waits")
    project.notes("parent", 2)
    kill(run, "both")
    project.write("go", "")
    assert (resume(project)["result"], project.ran()) == (3, ["child 1", "child 2"])


def test_a_finished_job_runs_again_if_a_job_that_it_left_behind_failed(project):
    project.flow(NESTED)
    broken = project.write("broken", "")
    project.result("leaves", status=1)
    broken.unlink()
    assert resume(project)["result"] == 3


def test_lone_calls_maps_and_nameless_workflows_can_be_resumed(project):
    project.flow(
        """
        @ol.task
        def fragile(n: int) -> int:
            probe.ran(str(n))
            assert n != 2 or os.path.exists("mended")
            return n
        if __name__ == "__main__":
            local = ol.workflow(lambda: fragile(1) + fragile(2), name="local")
            print(eval(sys.argv[1]))
        """
    )
    for call in "fragile(2)", "fragile.map([1, 2])", "local()":
        project.run("python", "flow.py", call, status=1)
    nameless, mapped, lone = (run["run"] for run in project.runs())
    project.write("mended", ""), project.forget_notes()
    assert [project.oarlock("resume", run).out for run in (lone, mapped)] == ["2\n", "[1, 2]\n"]
    assert f"local.resume('{nameless}')" in project.oarlock("resume", nameless, status=2).err
    assert project.run("python", "flow.py", f"local.resume('{nameless}')").out == "3\n"
    assert project.ran() == ["2"] * 3


def test_stored_inputs_take_the_fields_that_their_class_has_today(project):
    project.flow(STEPS.replace("x + 3", "x / 0"))
    project.write("go", "")
    project.run("python", "flow.py", status=1)
    edit(project, "x / 0", "x + 3"), edit(project, "start.value + 1", "start.value + start.step")
    edit(project, "    value: int", "    value: int\n    step: int"), edit(project, " = Start(0)", "")
    assert "lacks the field step" in project.oarlock("resume", "last", status=2).err
    edit(project, "step: int", "step: int = 1"), project.forget_notes()
    assert (resume(project)["result"], project.ran()) == (53, ["first", "third"])
