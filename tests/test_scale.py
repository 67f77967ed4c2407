"""`oarlock scale` and `oarlock doctor` on one machine."""

import csv
import json
from xml.etree import ElementTree

import pytest

FLOW = """
    import time

    @ol.task(gang=ol.Torch(procs_per_node=1), cache=True)
    def train(kind: str, work: float = 0.2) -> None:
        probe.note("ran", kind=kind, size=ol.context().world_size)
        # Rank 0 fails, since it would otherwise be stopped before its note.
        assert (kind, ol.context().world_size, ol.context().rank) != ("=<b>", 2, 0), "no room"
        time.sleep(work * ol.context().rank + 0.01)

    @ol.task
    def plain(): ...

    @ol.task(gang=ol.Torch(procs_per_node=1))
    def repeats(repeat: int = 1):
        probe.note("ran", repeat=repeat)
"""


def test_scale_gives_a_table_a_csv_file_and_a_plot(project):
    project.flow(FLOW)
    run = project.oarlock(
        "scale", "flow.py", "train", "--nodes", "2,1", "--vary", "kind=a,=<b>", "--work=0.3", status=1
    )
    assert sorted((note["kind"], note["size"]) for note in project.notes("ran", rank=0)) == [
        ("=<b>", 1),
        ("=<b>", 2),
        ("a", 1),
        ("a", 2),
    ]
    assert run.out.split()[:5] == ["KIND", "NODES", "SECONDS", "SPEED-UP", "EFFICIENCY"]
    one, two, odd, failed = csv.DictReader((project.dir / "scale-train.csv").read_text().splitlines())
    assert float(two["seconds"]) >= 0.3
    speedup = float(one["seconds"]) / float(two["seconds"])
    assert (float(two["speedup"]), float(two["efficiency"])) == pytest.approx((speedup, speedup / 2))
    assert (odd["kind"], failed["seconds"], "AssertionError" in failed["error"]) == ("'=<b>", "", True)
    plot = ElementTree.parse(project.dir / "scale-train.svg").getroot()
    assert {"kind=a", "kind==<b>", "Speed-up"} <= set(plot.itertext())
    assert len(plot.findall("{*}circle")) == 3 * 3


def test_options_before_the_file_leave_their_names_to_the_inputs(project):
    project.flow(FLOW)
    project.write("inputs.toml", "repeat = 7")
    options = "--nodes", 1, "--repeat", 2, "--json", "--config", "inputs.toml"
    [row] = json.loads(project.oarlock("scale", *options, "flow.py", "repeats").out)["rows"]
    assert (row["inputs"], row["speedup"], row["error"]) == ({}, 1, None)
    project.oarlock("scale", *options, "flow.py", "repeats", "--", "--repeat", 5)
    assert [note["repeat"] for note in project.notes("ran")] == [7, 7, 5, 5]


def test_the_table_outlives_a_file_that_cannot_be_written(project):
    project.flow(FLOW)
    (project.dir / "scale-repeats.csv").mkdir()
    run = project.oarlock("scale", "flow.py", "repeats", "--nodes=1", status=2)
    assert ("100%" in run.out, "scale-repeats.csv" in run.err) == (True, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --kind=a", "--nodes"),
        ("train --kind=a --nodes=0", "not a whole number above 0"),
        ("train --nodes=1 --vary=knd=a", "did you mean"),
        ("train --kind=a --nodes=1 --out=no/such", "its directory is missing"),
        ("plain --nodes=1", "has no gang"),
        ("train --nodes=1 --vary=kind", "name an input and its values"),
        ("train --nodes=1 --vary=kind=a --vary=kind=b", "names kind twice"),
        ("train --nodes=1,2 --vary=kind=a,b --repeat=251", "more than 1000 jobs"),
        ("repeats --nodes=1 --repeat=2", "both an input and an option of `oarlock scale`"),
    ],
)
def test_scale_refuses_a_wrong_call_before_it_runs_anything(project, words, message):
    project.flow(FLOW)
    assert message in project.oarlock("scale", "flow.py", *words.split(), status=2).err
    assert project.runs() == []


@pytest.mark.frameworks
def test_doctor_checks_this_machine(project):
    findings = json.loads(project.oarlock("doctor", "--json").out)["findings"]
    assert {"python", "oarlock", "store", "gpus", "shared memory", "network"} <= {
        each["check"] for each in findings
    }
    assert "PyTorch sums across them" in findings[-1]["message"]


def test_doctor_says_how_to_mend_a_missing_slurm(project):
    out = project.oarlock(
        "doctor", "--on=slurm", status=1, env={"PATH": project.env["PATH"].split(":")[0]}
    ).out
    assert "there is no sbatch on PATH" in out
    assert "login node" in out.split("\nfix")[1]
