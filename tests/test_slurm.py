"""Jobs on a real Slurm: submitting, watching and stopping them."""

import json
import os
import signal
import sys

import pytest
from harness import until
from slurm_bed import ask, drain, profile, queue, stand_in, start_counter
from test_examples import EXAMPLES, FASHION, copy

STRATEGIES = "ddp", "fsdp", "deepspeed", "horovod"
pytestmark = pytest.mark.slurm

WHERE = """
    import json, os, probe, socket, sys
    names = ["WORLD_SIZE", "SLURM_JOB_ID", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "FROM_SETUP", "WRAPPED"]
    probe.note("where", host=socket.gethostname(), argv=sys.argv, cwd=os.getcwd(), **{name: os.environ.get(name) for name in names})
    print("out", probe.RANK)
    print("err", probe.RANK, file=sys.stderr)
"""
PLACES = """
    import socket

    @ol.task(gang=ol.Torch(nodes=2), cache=True)
    def train(data: ol.File, factor: int = 2) -> dict:
        probe.note("where", host=socket.gethostname(), job=os.environ["SLURM_JOB_ID"])
        print("training")
        return {"text": data.read_text() * factor, "size": ol.context().world_size}

    @ol.task
    def square(x: int) -> int:
        probe.note("square", array=os.environ.get("SLURM_ARRAY_JOB_ID"), job=os.environ["SLURM_JOB_ID"])
        return x * x

    @ol.workflow
    def main(data: ol.File, count: int = 2) -> list:
        return [train(data), square.map(range(count))]
"""
HELD = """
    @ol.task
    def hold(x: int = 0) -> int:
        probe.note("up")
        probe.wait_for("go")
        return x

    @ol.workflow
    def main(count: int = 3) -> list:
        return hold.map(range(count))
"""


def test_a_profile_s_settings_reach_slurm_and_the_ranks(project):
    settings = {
        "partition": "scavenger",
        "account": "vision",
        "time": "90m",
        "cpus": 4,
        "memory": "3Gi",
        "gpus": 2,
    }
    profile(
        project,
        **settings,
        setup=["export FROM_SETUP=yes"],
        container=["env", "WRAPPED=yes"],
        sbatch=["--comment=my run"],
    )
    project.write("where.py", WHERE)
    run = project.launch("--nnodes=2", "--nproc-per-node=gpu", "where.py")
    notes = project.notes("where")
    assert [note["host"] for note in notes] == ["node1", "node1", "node2", "node2"]
    wanted = {
        "WORLD_SIZE": "4",
        "OMP_NUM_THREADS": "2",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "FROM_SETUP": "yes",
        "WRAPPED": "yes",
    }
    assert all(note.items() >= wanted.items() for note in notes)
    assert sorted(run.out.splitlines()) == [f"out {rank}" for rank in range(4)]
    assert "err 3" in run.err
    assert "out 3" in project.oarlock("logs", "last").out
    job = ask("scontrol", "show", "job", project.show()["jobs"][0]["slurm_job"])
    for fact in (
        "Partition=scavenger",
        "Account=vision",
        "TimeLimit=01:30:00",
        "MinMemoryNode=3G",
        "Comment=my run",
    ):
        assert fact in job


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": "nowhere"}, "invalid partition specified: nowhere"),
        ({"partition": "a\n#SBATCH --hold"}, "cannot be Slurm's --partition"),
        ({"partiton": "main"}, "unknown field `partiton`"),
        ({"sbatch": ["--output=mine"]}, "is for Oarlock to set"),
        ({"time": 30}, 'write "30m"'),
        ({"sbatch": ["exclusive"]}, "is not an option of sbatch"),
    ],
)
def test_a_wrong_profile_is_named(project, settings, message):
    profile(project, **settings)
    project.write("where.py", WHERE)
    error = project.launch("where.py", status=2).err
    assert message in error
    if "nowhere" in message:
        assert os.path.isfile(error.split("script: ")[1].strip())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"setup": ["test -e missing"]}, "status 1 from: test -e missing"),
        ({"container": ["no-apptainer"]}, "no-apptainer"),
    ],
)
def test_a_job_that_cannot_start_says_why(project, settings, message):
    profile(project, **settings)
    project.write("where.py", WHERE)
    project.launch("--nnodes=2", "where.py", status=1)
    assert project.failure()["kind"] == "startup"
    assert message in project.failure()["detail"]


@pytest.mark.parametrize("place", ["100% it's %j", "a\\b %j"])
def test_names_paths_and_arguments_arrive_byte_for_byte(project, place):
    name, args = (
        "a $(touch x)\n#SBATCH --hold.py",
        ["", ":", "a\r\nb", "'\"\\", "`touch x`", "--", ";", "%j", "\udcff"],
    )
    directory = project.write(f"{place}/{name}", WHERE).parent
    (directory / "probe.py").write_text((project.dir / "probe.py").read_text())
    project.env["OARLOCK_STORE"] = str(directory / "store")
    project.launch("--on=slurm", name, *map(os.fsencode, args), cwd=directory)
    [note] = project.notes("where")
    assert (note["argv"], note["cwd"]) == ([name, *args], str(directory))
    assert not (directory / "x").exists()


def test_settings_that_this_cluster_lacks_are_in_the_script(project):
    profile(project, qos="high", constraint="a100|h100", gpus=2, gpu_type="a100")
    project.write("where.py", WHERE)
    lines = project.launch("--dry-run", "where.py").out.splitlines()
    assert {"#SBATCH --qos=high", "#SBATCH --constraint=a100|h100", "#SBATCH --gres=gpu:a100:2"} <= set(lines)
    project.flow('@ol.task(resources=ol.Resources(gpu=1, gpu_type="h100"))\ndef train(): ...')
    assert "#SBATCH --gres=gpu:h100:1\n" in project.oarlock("run", "--dry-run", "flow.py").out


def test_a_script_s_preview_is_what_is_submitted_and_can_be_edited(project):
    project.write("where.py", WHERE)
    words = "--on", "slurm", "--nnodes=1", "where.py", "x"
    script = project.launch("--dry-run", *words).out
    assert (project.runs(), len(script.splitlines()) < 25) == ([], True)
    project.launch(*words)
    assert [each.read_text() for each in project.dir.glob(".oarlock/batches/*/*.sh")] == [script]
    project.forget_notes()
    project.write("job.sh", script.replace("#SBATCH --nodes=1", "#SBATCH --nodes=2"))
    job = project.run("sbatch", "--parsable", "job.sh").out.strip()
    assert [note["host"] for note in project.notes("where", 2)] == ["node1", "node2"]
    shown = json.loads(project.oarlock("wait", "last", "--json").out)
    assert (shown["status"], shown["jobs"][0]["slurm_job"], len(project.runs())) == ("succeeded", job, 2)


def test_a_task_s_preview_can_be_submitted_twice(project):
    project.flow(PLACES.replace("cache=True", 'env={"TOKEN": "hush"}'))
    project.write("data", "ab")
    script = project.oarlock("run", "--on=slurm", "--dry-run", "flow.py", "train", "--data=data").out
    assert (project.runs(), queue(), "hush" in script) == ([], [], False)
    project.write("job.sh", script)
    project.write("data", "changed")
    for count in 1, 2:
        project.run("sbatch", "job.sh")
        project.notes("where", 2 * count)
        assert json.loads(project.oarlock("wait", "last").out) == {"text": "abab", "size": 2}
    assert len(project.runs()) == 2
    drain()
    kept = [
        file.parent.name for file in project.dir.glob(".oarlock/batches/*/*") if b"hush" in file.read_bytes()
    ]
    assert not [name for name in kept if name.startswith(tuple(run["run"] for run in project.runs()))]


def test_a_workflow_runs_caches_and_maps_by_arrays(project):
    profile(project)
    stand_in(project, "squeue", f'echo "$@" >>{project.base}/queries; exec $REAL "$@"')
    project.flow(PLACES)
    project.write("data", "ab")
    run = project.oarlock("run", "--json", "flow.py", "--data=data", "--count=16")
    assert json.loads(run.out)["result"] == [{"text": "abab", "size": 2}, [x * x for x in range(16)]]
    assert "[train] training" in run.err
    assert [note["host"] for note in project.notes("where")] == ["node1", "node2"]
    # The cluster's arrays are too small for all 16.
    assert len({note["array"] for note in project.notes("square")} - {None}) == 2
    queries = (project.base / "queries").read_text().splitlines()
    assert len(queries) < 16
    assert all("--user=0" in query for query in queries)
    assert project.result("--data=data")["jobs"][0]["cached"]
    profile(project, setup=["true"])
    assert "the nodes' environment is new" in project.result("--data=data")["jobs"][0]["miss"]


def test_no_more_jobs_are_queued_than_the_profile_allows(project):
    profile(project, max_jobs=2)
    project.flow(HELD)
    run = project.start("oarlock", "run", "flow.py", "--count=5")
    project.notes("up", 2)
    assert len(queue()) == 2
    project.write("go", "")
    assert run.finish().out == "[0, 1, 2, 3, 4]\n"


def test_a_queued_job_shows_its_reason_and_runs_the_code_as_submitted(project):
    profile(project, sbatch=["--hold"])
    project.write("models/net.py", "SIZE = 1")
    project.write("gone.py", "SIZE = 2")
    project.write("train.py", "import gone, models.net\nprint(gone.SIZE + models.net.SIZE, __file__)")
    project.flow(
        "import gone\n@ol.task\ndef size(): return gone.SIZE\n@ol.workflow\ndef main(): return size() + 10"
    )
    script, task = (
        project.start("oarlock", "launch", "train.py"),
        project.start("oarlock", "run", "flow.py", "size"),
    )
    until(lambda: "JobHeld" in script.err and "JobHeld" in task.err, "the reason")
    assert "waiting: JobHeld" in project.oarlock("show", "last").out
    assert [each["status"] for each in project.runs()] == ["pending"] * 2
    workflow = project.oarlock("run", "--detach", "flow.py", "main").out.strip()
    assert project.show(workflow)["status"] == "pending"
    for name in "train.py", "flow.py", "models/net.py":
        project.write(name, "half an edit (")
    (project.dir / "gone.py").unlink()
    profile(project)
    ask("scontrol", "release", ",".join(queue()))
    assert (script.finish().out, task.finish().out) == (f"3 {project.dir}/train.py\n", "2\n")
    assert project.oarlock("wait", workflow).out == "12\n"


@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_stopping_leaves_nothing_in_the_queue(project, how):
    # Two jobs fill the cluster, so the third waits.
    profile(project, cpus=8)
    project.flow(HELD)
    run = project.start("oarlock", "run", "flow.py")
    project.notes("up", 2)
    if how == "cancel":
        project.oarlock("cancel", "last")
    else:
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
    assert queue() == []
    run.finish(1 if how == "cancel" else 130)
    shown = project.show()
    assert {shown["status"], *(job["status"] for job in shown["jobs"])} == {"cancelled"}
    assert "scancel" not in run.err


def test_ctrl_c_gives_a_script_more_than_slurm_s_time_to_save(project):
    project.write(
        "save.py",
        """
        import probe, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(7), probe.note("saved"), sys.exit()))
        probe.note("up")
        time.sleep(999)
        """,
    )
    run = project.start("oarlock", "launch", "--on=slurm", "--nnodes=2", "save.py")
    project.notes("up", 2)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert (len(project.notes("saved")), queue(), project.show()["status"]) == (2, [], "cancelled")


@pytest.mark.parametrize("command", ["launch hold.py", "run flow.py hold", "run flow.py main"])
def test_a_detached_run_leaves_nothing_on_the_login_node(project, command):
    project.flow(HELD)
    project.write("hold.py", "import probe\nprobe.note('up')\nprobe.wait_for('go')")
    verb, *rest = command.split()
    run = project.oarlock(verb, "--on=slurm", "--detach", *rest).out.strip()
    project.notes("up", 1)
    until(
        lambda: not project.processes(lambda env: "SLURM_JOB_ID" not in env),
        "the submitter to leave",
    )
    assert project.show(run)["status"] == "running"
    project.write("go", "")
    shown = json.loads(project.oarlock("wait", run, "--json").out)
    assert (shown["result"], shown["resumed"]) == (
        {"hold.py": None, "hold": 0, "main": [0, 1, 2]}[rest[-1]],
        0,
    )


def test_a_resume_picks_up_jobs_in_the_queue(project):
    profile(project, cpus=8)
    project.flow(HELD)
    run = project.start("oarlock", "run", "flow.py")
    project.notes("up", 2)
    run.process.kill()
    until(lambda: not project.processes(lambda env: "SLURM_JOB_ID" not in env), "the driver to leave")
    resumed = project.start("oarlock", "resume", "last")
    until(lambda: resumed.err.count("picked up") == 3, "the resume")
    project.write("go", "")
    assert (resumed.finish().out, len(project.notes("up"))) == ("[0, 1, 2]\n", 3)


@pytest.mark.parametrize(
    "reply",
    ["until [ -e go ]; do sleep .1; done", "echo timed out >&2; exit 1", '$REAL "$@" | sed s/RUNNING/NOVEL/'],
)
def test_the_last_known_state_stands(project, reply):
    profile(project)
    stand_in(project, "squeue", f"echo $$ >>{project.base}/asked; {reply}")
    run, _ = start_counter(project)
    until((project.base / "asked").exists, "a query")
    assert project.show()["status"] == "running"
    project.write("go", "")
    run.finish()


@pytest.mark.parametrize("opening", [["salloc"], ["sbatch", "--wait", "--output=out"]])
def test_an_allocation_s_nodes_are_used_without_queueing(project, opening):
    project.write("where.py", WHERE)
    project.write("data", "ab")
    project.flow(PLACES)
    lines = [
        "oarlock launch --nproc-per-node 2 where.py",
        "srun oarlock launch --nproc-per-node 2 where.py",
        "oarlock run flow.py --data data --count 5",
    ]
    project.write("job.sh", "\n".join(["#!/bin/bash -e", *lines])).chmod(0o755)
    project.run(*opening, "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2", "./job.sh")
    notes = project.notes("where") + project.notes("square")
    assert len({note.get("job") or note["SLURM_JOB_ID"] for note in notes}) == 1
    assert (
        sorted(note["host"] for note in notes if note.get("WORLD_SIZE") == "4")
        == ["node1"] * 4 + ["node2"] * 4
    )
    assert [each["status"] for each in project.runs()] == ["succeeded"] * 3
    assert project.show()["result"] == [{"text": "abab", "size": 2}, [0, 1, 4, 9, 16]]


@pytest.mark.parametrize("asked", [["--gpus-per-node=2"], ["--ntasks-per-node=2", "--gpus-per-task=1"]])
def test_a_gang_gets_an_allocation_s_gpus(project, asked):
    project.flow("@ol.task(gang=ol.Torch(nodes=2))\ndef train(): return ol.context().world_size")
    project.write("where.py", WHERE)
    assert project.run("salloc", "-N2", *asked, "oarlock", "run", "flow.py").out == "4\n"
    project.run("salloc", "-N2", *asked, "oarlock", "launch", "--nproc-per-node=gpu", "where.py")
    assert len(project.notes("where")) == 4


def test_an_elastic_job_takes_the_nodes_that_there_are(project):
    project.write("where.py", WHERE)
    project.launch("--on=slurm", "--nnodes=1:3", "where.py")
    assert [note["host"] for note in project.notes("where")] == ["node1", "node2"]


def test_a_cluster_s_limit_on_queued_jobs_is_heeded(project):
    refuse = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    stand_in(
        project, "sbatch", f'if grep -q "array=0-[2-9]" "${{@: -2:1}}"; then {refuse}; fi; exec $REAL "$@"'
    )
    project.flow(HELD)
    project.write("go", "")
    assert project.result("--on=slurm", "--count=5")["result"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("command", ["launch hold.py", "run flow.py hold"])
def test_a_job_whose_sbatch_timed_out_does_not_run(project, command):
    stand_in(project, "sbatch", '$REAL --hold "$@"; echo Socket timed out >&2; exit 1')
    project.flow(HELD)
    project.write("hold.py", "import probe\nprobe.note('up')")
    verb, *rest = command.split()
    assert "timed out" in project.oarlock(verb, "--on=slurm", *rest, status=2 if verb == "launch" else 1).err
    ask("scontrol", "release", *queue())
    drain()
    assert project.notes("up") == []


def test_an_allocation_that_does_not_fit_is_named(project):
    project.write("where.py", WHERE)
    small = project.run("salloc", "-N1", "oarlock", "launch", "--nnodes=2", "where.py", status=2)
    assert "it needs 2 nodes, and this allocation has 1" in small.err
    crowded = project.run("srun", "-N1", "-n2", "oarlock", "launch", "where.py", status=2)
    assert "--ntasks-per-node=1" in crowded.err


def test_a_job_that_a_task_submits_inherits_nothing(project):
    project.flow(
        """
        @ol.task
        def child(name: str):
            names = ["RANK", "OWN", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "SLURM_JOB_NUM_NODES", "OMP_NUM_THREADS"]
            probe.note(name, seen=[os.environ.get(name) for name in names])
            assert name != "late" or os.path.exists("go")

        @ol.task(gang=ol.Torch(nodes=2), resources=ol.Resources(cpu=3, gpu=1), env={"OWN": "1"})
        def parent():
            child("early")
            child.submit("late")
        """
    )
    failed = project.result("parent", "--on=slurm", status=1, env={"SBATCH_ARRAY_INX": "0-3"})
    assert [note["seen"] for note in project.notes("early")] == [[None, None, None, "1", "1", "1"]]
    assert [job["status"] for job in failed["jobs"]] == ["succeeded", "succeeded", "failed"], failed["error"]


def test_another_environment_s_python_runs_the_ranks(project):
    project.run(sys.executable, "-m", "venv", "--without-pip", "env")
    project.flow("@ol.task\ndef prefix():\n    import only_there\n    return sys.prefix")
    profile(project, venv="env")
    assert "install Oarlock" in project.oarlock("doctor", status=1).out
    site = next(project.dir.glob("env/lib/*/site-packages"))
    (site / "outer.pth").write_text(next(each for each in sys.path if each.endswith("site-packages")))
    (site / "only_there.py").touch()
    assert project.result()["result"] == str(project.dir / "env")


@pytest.mark.frameworks
def test_doctor_finds_gpus_that_pytorch_cannot_use(project):
    profile(project, gpus=1)
    findings = json.loads(project.oarlock("doctor", "--json", status=1).out)["findings"]
    assert findings[0]["message"] == "it ran on node1, node2"
    assert [(each["check"], bool(each["fix"])) for each in findings if each["status"] != "ok"] == [
        ("gpus", True)
    ]


@pytest.mark.frameworks
def test_tensorflow_s_and_jax_s_gangs_need_no_wiring(project):
    project.flow(
        """
        @ol.task(gang=ol.TensorFlow(chief=1, workers=2), resources=ol.Resources(cpu=4))
        def with_tensorflow() -> float:
            import tensorflow as tf
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
            return float(strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), axis=None))

        @ol.task(gang=ol.Jax(nodes=2))
        def with_jax() -> float:
            from jax.experimental import multihost_utils
            return float(multihost_utils.process_allgather(ol.context().rank + 1.0).sum())

        @ol.workflow
        def main():
            return with_tensorflow(), with_jax()
        """
    )
    assert project.oarlock("run", "--on=slurm", "flow.py").out.endswith("(3.0, 3.0)\n")


@pytest.mark.frameworks
def test_the_strategies_example_trains_on_two_nodes(project):
    copy(project, "strategies.py")
    args = (
        "main",
        "--on=slurm",
        "--config",
        EXAMPLES / "strategies.yaml",
        "--data",
        FASHION,
        "--nodes=2",
        "--ranks=1",
    )
    results = [
        project.result(*args, "--hp.epochs=1", "--hp.steps=30", "--strategy", each)["result"]
        for each in STRATEGIES
    ]
    assert all(len(each["epoch_seconds"]) == 1 and each["peak_memory_mib"] > 100 for each in results)
    accuracies = [each["accuracy"] for each in results]
    assert accuracies[0] > 0.6
    assert accuracies == pytest.approx([accuracies[0]] * 4, abs=0.01)
    assert {start["node"] for start in project.attempts()[0]["starts"]} == {"node1/0", "node2/1"}


def test_scale_runs_on_the_cluster(project):
    project.flow(PLACES)
    project.write("data", "ab")
    scaled = project.oarlock(
        "scale", "flow.py", "train", "--on=slurm", "--nodes=1,2,3", "--data=data", "--json", status=1
    )
    assert [bool(row["seconds"]) for row in json.loads(scaled.out)["rows"]] == [True, True, False]
    assert len(project.notes("where")) == 3
