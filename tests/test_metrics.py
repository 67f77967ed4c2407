"""`log`, what the agent measures, and the ways to read both."""

import csv
import io
import json
import math
import signal
import subprocess

import pytest
from harness import until


def curves(project, *options, run="last"):
    found = json.loads(project.oarlock("metrics", run, "--json", *options).out)
    return {(each["name"], each["rank"]): each for each in found}


def points(curve):
    return list(zip(curve["steps"], curve["values"], strict=True))


@pytest.mark.stores
def test_redone_steps_replace_the_lost_ones_in_every_reader(project):
    project.flow("""
        @ol.task(gang=ol.Torch(nodes=2), retries=1, cache=True)
        def train():
            me = ol.context()
            ol.log(step=0, loss=100 + me.attempt)
            for step in range(4, 7) if me.attempt else range(1, 10):
                ol.log(step, loss=10 * me.attempt + me.rank)
            ol.log(epoch=0.5, **{"=cmd|' /c calc'!A0": float("nan")})
            if me.attempt == 0:
                probe.note("logged")
                probe.wait_for_notes("logged", 2)
                os.kill(os.getpid(), 9)

        @ol.workflow
        def main():
            job = train.submit()
            job.wait()
            return [job.metrics()["loss"][:2], job.metrics(rank=1)["loss"].values, sorted(job.metrics())]
    """)
    steps, values = [0, 1, 2, 3, 4, 5, 6], [101, 0, 0, 0, 10, 10, 10]
    expected = [[steps, values], [101, 1, 1, 1, 11, 11, 11], ["=cmd|' /c calc'!A0", "epoch", "loss"]]
    assert project.result("main")["result"] == expected
    assert "metric: loss 10 at step 6" in project.oarlock("show", "last").out
    assert "metric   epoch 0.5 at step 0" in project.oarlock("show", "last-train").out
    assert project.show()["jobs"][0]["metrics"]["loss"] == {"step": 6, "value": 10}

    rows = list(csv.DictReader(io.StringIO(project.oarlock("metrics", "last").out)))
    assert [(int(row["step"]), float(row["value"])) for row in rows[2:]] == list(
        zip(steps, values, strict=True)
    )
    assert rows[0]["name"] == "'=cmd|' /c calc'!A0"
    assert math.isnan(float(rows[0]["value"]))
    assert {rank for _, rank in curves(project, "--all-ranks")} == {0, 1}

    first, again = project.show()["run"], project.result("main")
    assert (again["jobs"][0]["cached"], again["result"]) == (True, expected)
    project.oarlock("rm", f"{first}-train")
    assert not [key for key in project.store.sizes("runs") if "/metrics/" in key]
    assert "has no metrics" in project.oarlock("metrics", "last").err


def test_log_goes_on_while_its_agent_is_stopped_and_loses_nothing(project):
    project.write(
        "train.py",
        """
        import os, threading, oarlock as ol, probe
        probe.note("ready")
        probe.wait_for("go")
        def work(name):
            for step in range(50_000):
                ol.log(**{name: step})
        if os.fork() == 0:
            work("fork")
            os._exit(0)
        (thread := threading.Thread(target=work, args=["thread"])).start()
        work("main")
        thread.join(), os.wait()
        probe.note("logged")
        os.kill(os.getpid(), 9)
        """,
    )
    launcher = project.start("oarlock", "launch", "--rdzv-conf=keep_alive_interval=999", "train.py")
    project.notes("ready", 1)
    (agent,) = launcher.agents()
    agent.send_signal(signal.SIGSTOP)
    project.write("go", "")
    project.notes("logged", 1)
    agent.send_signal(signal.SIGCONT)
    launcher.finish(1)
    found = curves(project)
    for name in "fork", "main", "thread":
        assert points(found[name, 0]) == [(step, step) for step in range(50_000)]


def test_what_is_no_metric_is_named(project):
    project.write(
        "train.py",
        """
        import numpy, oarlock as ol
        for args, numbers in [
            ([], {"a": "0.5"}), ([], {"b": numpy.zeros(2)}), ([], {"c": 1j}), ([], {"d": None}), ([{"loss": 1}], {}),
            ([-1], {"e": 1}), ([], {"system/cpus": 1}), ([], {"x" * 201: 1}),
        ]:
            try:
                ol.log(*args, **numbers)
            except (TypeError, ValueError) as error:
                print(error)
        for step in 2, 1, 1:
            ol.log(numpy.int64(step), a=numpy.float32(0.5), b=True, c=numpy.ones((1, 1)))
        """,
    )
    said = project.launch("train.py").out.splitlines()
    parts = (
        "a must be one real",
        "shape (2,)",
        "c must",
        "NoneType",
        "log(**metrics)",
        "not -1",
        "kept for",
        "has 201",
    )
    assert [part in line for part, line in zip(parts, said, strict=True)] == [True] * len(parts)
    assert {name: points(each) for (name, _), each in curves(project).items()} == {
        name: [(1, value), (1, value), (2, value)] for name, value in {"a": 0.5, "b": 1, "c": 1}.items()
    }
    assert project.run("python", "train.py").err.count("records nothing outside") == 1


@pytest.mark.frameworks
def test_steps_are_the_checkpointer_s_and_tensorboard_reads_them(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.flow("""
        import torch
        from oarlock.torch import Checkpointer

        @ol.task(retries=1)
        def train(how: str):
            state, attempt = {"done": 0}, ol.context().attempt
            checkpoints = Checkpointer(state=state, every=4)
            checkpoints.restore()
            for step in range(state["done"], 10):
                if step % 2 == 0:
                    ol.log(loss=torch.tensor(float(attempt), requires_grad=True) * 1)
                if (step, attempt) == (7, 0):
                    os.kill(os.getpid(), 9)
                state["done"] += 1
                if how == "step":
                    checkpoints.step()
                elif step == 3:
                    checkpoints.save()

        @ol.workflow
        def main():
            train("step"), train("save")
    """)
    project.result("main")
    project.oarlock("metrics", "last", "--tensorboard", "board")
    homes = project.oarlock("metrics", "last", "--tensorboard", "board").out.split()
    read = [EventAccumulator(str(project.dir / home)).Reload().Scalars("loss") for home in homes]
    assert sorted([(each.step, each.value) for each in events] for events in read) == [
        [(0, 0), (1, 0), (2, 1), (3, 1), (4, 1)],
        [(0, 0), (2, 0), (4, 1), (6, 1), (8, 1)],
    ]


@pytest.mark.frameworks
def test_log_does_not_wait_for_a_number_that_is_still_being_computed(project):
    project.write(
        "train.py",
        """
        import threading, jax, jax.numpy as jnp, oarlock as ol
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 400, lambda _, x: x @ x, x).sum())
        loss = slow(jnp.eye(512))
        assert not loss.is_ready()
        ol.log(loss=loss)
        assert "oarlock-log" in [thread.name for thread in threading.enumerate()]
        """,
    )
    project.launch("train.py")
    assert points(curves(project)["loss", 0]) == [(0, 512)]


# No test machine has a GPU, so this stands in for NVIDIA's library. A handle is its device's index plus 1.
NVML = """
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(char *uuid, long *device) { *device = uuid[4] - '0' + 1; return 0; }
int nvmlDeviceGetUtilizationRates(long device, unsigned *rates) { rates[0] = 10 * device; return 0; }
int nvmlDeviceGetMemoryInfo_v2(long device, unsigned long *memory) { memory[4] = device << 30; return 0; }
int nvmlDeviceGetTotalEnergyConsumption(long device, unsigned long *millijoules) {
    static unsigned long used[16];
    *millijoules = 777000 + (used[device] += 1000 * device);
    return 0;
}
"""


@pytest.mark.frameworks
def test_the_agent_measures_each_rank_and_the_slow_one_shows(project):
    source = project.write("../nvml/nvml.c", NVML)
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", source.with_name("libnvidia-ml.so.1"), source], check=True
    )
    project.write(
        "train.py",
        """
        import os, time, torch, torch.distributed as dist, oarlock as ol, probe
        dist.init_process_group("gloo")
        ballast, is_over = b"x" * (400 << 20) * probe.RANK, torch.zeros(1)
        while not is_over:
            time.sleep(0.3 * probe.RANK)
            is_over += os.path.exists("over")
            dist.all_reduce(is_over)
            ol.log(loss=1)
        """,
    )
    env = {"LD_LIBRARY_PATH": str(source.parent), "CUDA_VISIBLE_DEVICES": "2,GPU-4"}
    launcher = project.start("oarlock", "launch", "--nproc-per-node=2", "train.py", env=env)
    until(project.runs, "the run")

    def measured():
        found = curves(project, "--system", "--all-ranks")
        return len(found.get(("system/step_own_seconds", 1), {}).get("steps", ())) >= 4 and found

    found = until(measured, "four measurements", pause=0.3)
    project.write("over", "")
    launcher.finish()

    def of(name, pick=lambda values: values[-1]):
        return [pick(found[f"system/{name}", rank]["values"]) for rank in (0, 1)]

    waiting, own = (
        of("waiting_share", lambda all: sum(all[-3:])),
        of("step_own_seconds", lambda all: sum(all[-3:])),
    )
    assert waiting[0] > waiting[1]
    assert own[1] > own[0]
    assert min(of("step_seconds", max)) >= 0.25
    assert of("memory_bytes")[1] > 400 << 20
    assert min(of("cpus", sum)) > 0
    assert (of("gpu_share"), of("gpu_memory_bytes")) == ([0.3, 0.5], [3 << 30, 5 << 30])
    assert of("gpu_joules", lambda values: values[:3]) == [[0, 3, 6], [0, 5, 10]]
