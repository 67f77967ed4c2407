"""Preemption, lost nodes and changes of size. Whatever happens, the weights end as those of an unbroken run."""

import json
import os
import signal
import subprocess
import uuid

import psutil
import pytest
from harness import reserved_port, until

pytestmark = pytest.mark.frameworks

# It trains until there is a file named `go`. The weight is the sum of the samples seen, so it is known for any step.
TRAIN = """
    import os, time, probe, torch, oarlock as ol
    from oarlock.torch import Checkpointer, Loader, all_reduce, prepare

    def train() -> bool:
        place, model = ol.context(), prepare(torch.nn.Linear(1, 1, bias=False).double())
        model.weight.data.zero_()
        loader = Loader(range(10**9), global_batch_size=12)
        checkpoints = Checkpointer(model=model, loader=loader, every=int(os.environ.get("EVERY", 10**6)))
        step = first = getattr(checkpoints.restore(), "step", 0)
        for _ in loader.epochs(1):
            for batch in loader:
                model.weight.data += all_reduce(batch.sum())
                step += 1
                assert model.weight.item() == sum(range(12 * step))
                checkpoints.step()
                if step == first + 10:
                    probe.note("up", number=place.attempt, size=place.world_size, first=first)
                if all_reduce(os.path.exists("go")):
                    return True
                time.sleep(0.01)

    main = ol.task(train, gang=ol.Torch(nodes=(2, 3)), cache=True)
    fixed = ol.task(train, gang=ol.Torch(nodes=2), retries=1)

    if __name__ == "__main__":
        train()
"""


@pytest.fixture(autouse=True)
def script(project):
    project.write("flow.py", TRAIN)


def story(project):
    return [(each["world_size"], each["failure"] and each["failure"]["kind"]) for each in project.attempts()]


def finish(project, *runs):
    project.write("go", "")
    return [each.finish() for each in runs]


@pytest.mark.parametrize("whom", ["launcher", "agent", "rank", "rank by SIGTERM"])
@pytest.mark.usually("launcher", "rank by SIGTERM")
def test_a_warning_saves_and_restarts_with_no_retry_and_no_lost_step(project, whom):
    run = project.start("oarlock", "launch", "--nproc-per-node=3", "flow.py")
    rank = project.notes("up", 3)[1]["pid"]
    pid = {"launcher": run.pid, "agent": run.agents()[0].pid}.get(whom, rank)
    for _ in range(2):
        os.kill(pid, signal.SIGTERM if "TERM" in whom else signal.SIGUSR1)
    first = project.notes("up", 3, number=1)[0]["first"]
    finish(project, run)
    assert story(project) == [(3, "preempted"), (3, None)]
    [job] = project.show()["jobs"]
    assert (job["account"]["steps_lost"], job["checkpoints"][0]["step"], job["checkpoints"][0]["index"]) == (
        0,
        first,
        1,
    )


def test_a_warning_during_a_save_waits_for_it(project):
    project.write(
        "job.py",
        """
        import os, signal, probe, oarlock as ol
        from oarlock.torch import Checkpointer, barrier
        class Warns:
            def state_dict(self): return ol.context().attempt or probe.RANK or os.kill(os.getpid(), signal.SIGUSR1)
            def load_state_dict(self, state): pass
        checkpoints = Checkpointer(every=5, warns=Warns())
        while not (ol.context().attempt and checkpoints.restore()):
            checkpoints.step()
        """,
    )
    project.launch("--nproc-per-node=2", "job.py")
    assert story(project) == [(2, "preempted"), (2, None)]


@pytest.mark.stores
@pytest.mark.parametrize(("node", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL)])
@pytest.mark.usually("0-9")
def test_a_task_survives_the_loss_of_any_node(project, node, how):
    run = project.start("oarlock", "run", "flow.py", "fixed", env={"EVERY": "2"})
    agent = psutil.Process(project.notes("up", 2)[node]["pid"]).parent()
    until(lambda: project.show()["jobs"][0]["checkpoints"], "a checkpoint")
    agent.send_signal(how)
    assert project.notes("up", 2, number=1)[0]["first"] > 0
    finish(project, run)
    assert story(project) == [(2, "node_lost"), (2, None)]
    assert project.attempts()[1]["training"]["restored_from"] == "store"


def test_an_elastic_task_goes_on_smaller_and_is_then_not_cached(project):
    run = project.start("oarlock", "run", "flow.py", "main", env={"EVERY": "2"})
    # The driver replaces three agents.
    for _ in range(4):
        until(
            lambda: (job := project.runs() and project.show()["jobs"]) and job[0]["checkpoints"],
            "a checkpoint",
        )
        last = project.notes("up", 3, size=3)[-1]
        project.forget_notes()
        psutil.Process(last["pid"]).parent().kill()
    project.notes("up", 2, size=2)
    finish(project, run)
    assert story(project)[-2:] == [(3, "node_lost"), (2, None)]
    assert not project.result("main")["jobs"][0]["cached"]


def test_what_cannot_change_size_is_refused_early(project):
    project.write("job.py", "from oarlock.torch import Loader; Loader(range(9), 2)")
    flags = "--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-conf=last_call_timeout=0"
    with reserved_port() as port:
        assert (
            "needs global_batch_size"
            in project.launch(*flags, f"--rdzv-endpoint=localhost:{port}", "job.py", status=1).err
        )


class Network:
    """Three machines on one switch, at 192.0.2.1 to 192.0.2.3. They share the project's directory."""

    def __init__(self, project):
        self._project = project
        *self._machines, self._switch = self.names = [f"oarlock-{uuid.uuid4().hex[:8]}" for _ in range(4)]

    def _ip(self, command):
        subprocess.run(["ip", *command.split()], check=True)

    def build(self):
        for name in self.names:
            self._ip(f"netns add {name}")
        self._ip(f"-n {self._switch} link add switch up type bridge")
        for number, name in enumerate(self._machines):
            self._ip(f"link add wire netns {name} type veth peer name port{number} netns {self._switch}")
            self._ip(f"-n {name} addr add 192.0.2.{number + 1}/24 dev wire")
            self._ip(f"-n {name} link set lo up")
            self._ip(f"-n {name} link set wire up")
            self._ip(f"-n {self._switch} link set port{number} up")
            self.plug(number)

    def plug(self, number, is_in=True):
        self._ip(f"-n {self._switch} link set port{number} {'master switch' if is_in else 'nomaster'}")

    def launch(self, number, sizes="2:3", *flags, every=5):
        meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1", "--rdzv-conf=keep_alive_interval=2"
        command = "oarlock", "launch", f"--nnodes={sizes}", *meeting, *flags, "flow.py"
        env = {"EVERY": str(every), "GLOO_SOCKET_IFNAME": "wire"}
        return self._project.start("ip", "netns", "exec", self._machines[number], *command, env=env)

    def gang(self, *args, **options):
        nodes = [self.launch(number, *args, **options) for number in range(3)]
        self._project.notes("up", 3, size=3)
        self._project.forget_notes()
        return nodes


@pytest.fixture
def network(root, project):
    network = Network(project)
    try:
        network.build()
        yield network
    finally:
        for name in network.names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.parametrize("sizes", ["2:3", "1:3"])
@pytest.mark.parametrize("number", [2, 0])
@pytest.mark.usually("0-2:3")
def test_a_node_that_is_cut_off_is_left_behind_and_taken_back(project, network, number, sizes):
    nodes = network.gang(sizes)
    until(lambda: project.show()["jobs"][0]["checkpoints"], "a checkpoint")
    network.plug(number, is_in=False)
    assert project.notes("up", 2, size=2)[0]["first"] > 0
    until(lambda: "has lost touch" in nodes[number].err, "it to give way")
    network.plug(number)
    project.notes("up", 3, size=3)
    finish(project, *nodes)
    assert not project.notes("up", size=1)
    assert story(project) == [(3, "node_lost"), (2, None), (3, None)]
    assert project.attempts()[2]["training"]["restored_from"] == "memory"
    assert project.attempts()[1]["steps_lost"] == 0


def test_node_0_can_be_killed_and_replaced(project, network):
    nodes = network.gang("3", "--max-restarts=1")
    until(lambda: project.show()["jobs"][0]["checkpoints"], "a checkpoint")
    nodes[0].agents()[0].kill()
    nodes[0].finish(1)
    until(lambda: [*project.dir.glob(".oarlock/successors/*")], "an heir")
    assert project.show()["status"] == "running"
    nodes[0] = network.launch(0, "3", "--max-restarts=1")
    assert project.notes("up", 3, size=3)[0]["first"] > 0
    finish(project, *nodes)
    assert (len(project.runs()), project.show()["status"]) == (1, "succeeded")
    assert story(project) == [(3, "node_lost"), (3, None)]


def test_a_coordinator_that_was_frozen_commits_nothing_more(project, network):
    nodes = network.gang(every=1)
    until(lambda: project.show()["jobs"][0]["checkpoints"], "a checkpoint")
    [agent] = nodes[0].agents()
    agent.suspend()
    project.notes("up", 2, size=2)
    finish(project, *nodes[1:])
    manifests = {
        path: json.loads(path.read_text())
        for path in project.dir.glob(".oarlock/runs/*/checkpoints/**/manifest.json")
    }
    agent.resume()
    nodes[0].finish()
    assert {*project.dir.glob(".oarlock/runs/*/checkpoints/**/manifest.json")} == manifests.keys()
    assert (project.show()["status"], story(project)) == ("succeeded", [(3, "node_lost"), (2, None)])


@pytest.mark.parametrize("number", [2, 0])
@pytest.mark.usually("0")
def test_a_node_that_is_told_to_leave_saves_first(project, network, number):
    nodes = network.gang(every=10**6)
    nodes[number].process.terminate()
    nodes.pop(number).finish(143)
    project.notes("up", 2, size=2)
    finish(project, *nodes)
    assert story(project) == [(3, "preempted"), (2, None)]
    assert project.attempts()[0]["steps_lost"] == 0
