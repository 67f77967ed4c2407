"""Training inside a workflow, through seeded faults. `make chaos` runs many rounds, and a test's id is its seed."""

import csv
import io
import json
import random
import subprocess
from pathlib import Path

import faults
import pytest
import slurm_bed
from harness import until

pytestmark = [pytest.mark.frameworks, pytest.mark.chaos]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", metafunc.config.getoption("seeds") or [0])


@pytest.fixture
def small_disk(root, project):
    project.store.root.mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m,mode=700", "none", project.store.root], check=True
    )
    yield {faults.fill_the_disk: 4}
    subprocess.run(["umount", "--lazy", project.store.root], check=True)


def training(project):
    return next(job for job in project.show()["jobs"] if job["task"] == "train")


def failures(job, since):
    found = (each["failure"] for each in job["attempts"] if each["attempt"] >= since and each["failure"])
    return [(each["kind"], each["rank"]) for each in found]


def strike(victim, fault):
    project, number = victim.project, victim.number
    committed = max(
        (each["step"] for each in training(project)["checkpoints"] if not each["error"]), default=0
    )
    victim.linger(0.2)
    allowed = fault(victim)
    if [] not in allowed:
        until(lambda: victim.await_training() or victim.number > number, "another attempt")
    victim.await_training()
    until(
        lambda: training(project)["attempts"][-1]["attempt"] >= victim.number,
        "the attempt's record",
        pause=0.2,
    )
    assert failures(training(project), number) in allowed, victim.caller.err
    assert all(note["step"] >= committed for note in project.notes("up") if note["number"] > number)


@pytest.fixture
def campaign(project, request, seed):
    def run(further):
        project.write("flow.py", (Path(__file__).parent / "scripts/ordeal.py").read_text())
        weights = faults.EVERYWHERE | further
        chance = random.Random(f"{request.node.originalname} {seed}")
        chosen = chance.choices(list(weights), list(weights.values()), k=request.config.getoption("faults"))
        victim = faults.Victim(project, chance)
        victim.await_training()
        for fault in chosen:
            print(f"seed {seed}: {fault.__name__} in attempt {victim.number}")
            strike(victim, fault)
        project.say("stop")
        steps, weights = json.loads(victim.caller.finish().out)["result"]
        assert project.ran() == ["make_data"]

        def losses():
            rows = csv.DictReader(io.StringIO(project.oarlock("metrics", "last-train").out))
            return {(row["step"], row["value"]) for row in rows}

        logged = losses()
        project.env |= {"OARLOCK_ON": "local", "OARLOCK_STORE": str(project.base / "unbroken")}
        assert project.result("main", "--steps", steps)["result"] == [steps, weights]
        assert set() < logged <= losses()

    return run


def test_on_one_machine(campaign, small_disk):
    campaign(small_disk)


@pytest.mark.s3
def test_on_one_machine_with_s3(campaign):
    campaign({faults.take_s3_away: 8})


@pytest.mark.slurm
def test_on_slurm(campaign, project, small_disk):
    slurm_bed.profile(project)
    campaign(small_disk | faults.OF_NETWORK)


@pytest.mark.kubernetes
def test_on_kubernetes(campaign, cluster):
    campaign({faults.take_s3_away: 4} | faults.OF_NETWORK)
