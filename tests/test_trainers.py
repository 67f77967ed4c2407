"""Other projects' trainers, written as their users write them, and the directory that their checkpoints go to."""

import contextlib
import shutil
from pathlib import Path

import psutil
import pytest
from harness import reserved_port, until


@pytest.mark.frameworks
@pytest.mark.parametrize("trainer", ["lightning", "transformers", "accelerate", "deepspeed"])
def test_it_recovers_by_its_own_checkpoints_as_a_script_and_in_a_task(project, trainer, tmp_path_factory):
    shutil.copytree(Path(__file__).parent / "scripts/trainers", project.dir, dirs_exist_ok=True)
    project.env |= {
        "PROGRESS": "progress",
        "KILL_AT": "5",
        "HF_HOME": str(tmp_path_factory.getbasetemp().parent / "hf"),
    }
    project.flow(
        f"from with_{trainer} import train\nmain = ol.task(train, gang=ol.Torch(procs_per_node=2), retries=1)"
    )
    script = "launch", "--nproc-per-node=2", "--max-restarts=1", f"with_{trainer}.py"
    for command, env in (script, {"CHECKPOINTS": "kept"}), (("run", "flow.py", "main"), {}):
        progress = project.write("progress", "")
        project.oarlock(*command, env=env)
        assert [each["failure"] and each["failure"]["rank"] for each in project.attempts()] == [1, None]
        lines = map(str.split, progress.read_text().splitlines())
        weights = {
            (int(attempt), int(rank), int(step)): weight for attempt, rank, _, step, _, weight in lines
        }
        assert sorted(key[1:] for key in weights if key[0] == 1) == [
            (rank, step) for rank in (0, 1) for step in (4, 5, 6)
        ]
        # The ranks train together, and a step that is done again ends as it did.
        assert weights[1, 0, 6] == weights[1, 1, 6] != weights[1, 1, 5]
        assert weights[1, 1, 5] == weights[0, 1, 5]


STATE = """
    @ol.task(gang=ol.Torch(nodes=2), retries=1, cache=True)
    def main() -> list[str]:
        place = ol.context()
        (place.statedir / "empty").mkdir(exist_ok=True)
        (place.statedir / f"{place.attempt}-{place.rank}").write_text(str(place.rank))
        if place.attempt == 1:
            (place.statedir / f"0-{place.rank}").unlink()
        probe.note("up")
        probe.wait_for_notes("up", 2 * place.attempt + 2)
        while "WAITS" in os.environ:
            (place.statedir / "log").write_text(str(__import__("time").sleep(0.1)))
        assert place.attempt > 1
        return sorted(f"{each.name}={each.read_text() if each.is_file() else ''}" for each in place.statedir.iterdir())
"""


@pytest.mark.stores
def test_the_state_directory_lasts_through_attempts_and_resumes(project):
    project.flow(STATE)
    project.result("main", status=1)
    project.store.move_to_another_machine()
    project.oarlock("resume", "last")
    assert project.show()["result"] == ["1-0=0", "1-1=1", "2-0=0", "2-1=1", "empty="]
    # That result is built on what an earlier take left.
    project.forget_notes()
    assert not project.result("main", status=1)["jobs"][0]["cached"]
    project.oarlock("resume", "last", "--fresh")
    assert project.show()["result"] == ["2-0=0", "2-1=1", "empty="]


@pytest.mark.s3
def test_state_reaches_the_bucket_while_the_job_runs_and_a_log_grows(project):
    project.flow(STATE.replace("place.attempt > 1", "True"))
    project.start("oarlock", "run", "flow.py", "main", env={"WAITS": "1"})
    project.notes("up", 2)
    until(lambda: any("/state/lists/" in key for key in project.store.sizes("runs")), "the state")
    # All are stopped first, or the last would end by themselves on seeing the first die.
    for stop in psutil.Process.suspend, psutil.Process.kill:
        for each in project.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(each)
    until(lambda: not project.processes(), "the machine to be lost")
    project.store.move_to_another_machine()
    project.oarlock("resume", "last")
    assert project.show()["result"] == ["1-0=0", "1-1=1", "empty="]


@pytest.mark.s3
def test_machines_see_each_other_s_state_in_the_next_attempt(project):
    project.write(
        "job.py",
        """
        import oarlock as ol, probe
        place = ol.context()
        probe.note("seen", names=sorted(each.name for each in place.statedir.iterdir()))
        probe.wait_for_notes("seen", 2 * place.attempt + 2)
        (place.statedir / f"of-{place.rank}").write_text("x")
        probe.note("written")
        probe.wait_for_notes("written", 2)
        assert place.attempt
        """,
    )
    with reserved_port() as port:
        command = "oarlock", "launch", "--nnodes=2", f"--master-port={port}", "--max-restarts=1"
        nodes = [
            project.start(
                *command,
                f"--node-rank={rank}",
                "job.py",
                env={"XDG_CACHE_HOME": str(project.base / str(rank))},
            )
            for rank in range(2)
        ]
        for node in nodes:
            node.finish()
    assert [note["names"] for note in project.notes("seen")] == [[], [], ["of-0", "of-1"], ["of-0", "of-1"]]
