"""What the fault campaign does to a run of scripts/ordeal.py. Each fault returns the failures that it may cause, in any one of several sequences."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil
from harness import is_gone, until

NONE, NODE_LOST = [[]], [[("node_lost", None)]]


class Victim:
    """A run of two nodes with two ranks each."""

    def __init__(self, project, chance):
        self.project, self.chance = project, chance
        self.caller = project.start("oarlock", "run", "--json", "flow.py", "main")
        self.number = 0

    def await_training(self):
        """Returns once the gang has taken steps since this was called."""
        seen = len(self.project.notes("trains"))

        def later():
            assert self.caller.process.poll() is None, self.caller.err
            return self.project.notes("trains")[seen + 1 :]

        until(later, lambda: f"training to go on:\n{self.caller.err}", pause=0.1)
        self.number = max(note["number"] for note in self.project.notes("trains"))

    def rank(self, number):
        """In a pod it has another id than here."""
        [note] = self.project.notes("up", number=self.number, rank=number)
        for each in self.project.processes():
            with contextlib.suppress(OSError):
                is_there = os.readlink(f"/proc/{each.pid}/ns/pid") == note["space"]
                if is_there and f"\t{note['pid']}\nNSpgid" in Path(f"/proc/{each.pid}/status").read_text():
                    return each
        raise AssertionError(f"rank {number} is gone:\n{self.caller.err}")

    def agent(self, node):
        return self.rank(2 * node).parent()

    def fork_server(self):
        """A node's, or else one of its standbys."""
        node = self.chance.randrange(2)
        ranks = self.rank(2 * node), self.rank(2 * node + 1)

        def others():
            return [
                each for each in ranks[0].parent().children() if each not in ranks and not is_gone(each.pid)
            ]

        return min(until(others, "a fork server"), key=psutil.Process.create_time)

    def driver(self):
        [driver] = psutil.Process(self.caller.pid).children()
        return driver

    def linger(self, most):
        """How long a fault lasts is a part of it."""
        time.sleep(self.chance.uniform(0, most))

    def await_failure(self):
        self.project.notes("up", 4, number=self.number + 1)

    def resume(self):
        self.caller.process.wait()
        self.caller = self.project.start("oarlock", "resume", "--json", "last")
        until(lambda: "picked up" in self.caller.err, lambda: f"the job to be picked up:\n{self.caller.err}")


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    yield
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def kill_a_rank(victim):
    victim.rank(number := victim.chance.randrange(4)).kill()
    return [[("signal", number)]]


def kill_two_ranks(victim):
    numbers = victim.chance.sample(range(4), 2)
    for each in [victim.rank(number) for number in numbers]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    return [[("signal", number)] for number in numbers]


def stop_a_rank(victim):
    victim.rank(number := victim.chance.randrange(4)).suspend()
    return [[("hang", number)]]


def pause_a_rank(victim):
    with stopped(victim.rank(victim.chance.randrange(4))):
        victim.linger(1)
    return NONE


def kill_a_fork_server(victim):
    victim.fork_server().kill()
    victim.linger(0.2)
    return kill_a_rank(victim)


def stop_a_fork_server(victim):
    victim.fork_server().suspend()
    return kill_a_rank(victim)


def kill_an_agent(victim):
    victim.agent(1).kill()
    return NODE_LOST


def kill_the_coordinator(victim):
    victim.agent(0).kill()
    return NODE_LOST


def kill_an_agent_during_a_restart(victim):
    agent = victim.agent(victim.chance.randrange(2))
    [first] = kill_a_rank(victim)
    victim.linger(0.3)
    agent.kill()
    return [first, *NODE_LOST, first + NODE_LOST[0]]


def pause_an_agent(victim):
    with stopped(victim.agent(victim.chance.randrange(2))):
        victim.linger(2)
    return NONE


def stop_an_agent(victim):
    with stopped(victim.agent(victim.chance.randrange(2))):
        victim.await_failure()
    return NODE_LOST


def pause_the_driver(victim):
    with stopped(victim.driver()):
        victim.linger(2)
        return kill_a_rank(victim)


def kill_the_driver(victim):
    victim.chance.choice([victim.driver(), psutil.Process(victim.caller.pid)]).kill()
    victim.resume()
    return NONE


def _meanwhile(victim):
    victim.linger(1.5)
    failures = kill_a_rank(victim) if victim.chance.random() < 0.5 else NONE
    victim.linger(1.5)
    return failures


def fill_the_disk(victim):
    """The store is a small disk of its own."""
    filler = victim.project.store.root / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    failures = _meanwhile(victim)
    filler.unlink()
    return failures


def take_s3_away(victim):
    """The test bed has a network of its own."""
    manner = victim.chance.choice(["reject with tcp reset", "drop"])
    rule = (
        f"table ip chaos {{ chain away {{ type filter hook input priority 0; tcp dport 9000 {manner}; }}; }}"
    )
    subprocess.run(["nft", rule], check=True)
    try:
        return _meanwhile(victim)
    finally:
        subprocess.run(["nft", "delete table ip chaos"], check=True)


@contextlib.contextmanager
def _cut_off(victim):
    """The node's cable is pulled from the test bed's bridge."""
    rank = victim.rank(2 * victim.chance.randrange(2))
    far_end = Path(f"/proc/{rank.pid}/root/sys/class/net/eth0/iflink").read_text()
    [link] = [each for each in Path("/sys/class/net").glob("*/") if (each / "ifindex").read_text() == far_end]
    bridge = (link / "master").resolve().name
    subprocess.run(["ip", "link", "set", link.name, "nomaster"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", link.name, "master", bridge], check=True)


def cut_the_network_briefly(victim):
    with _cut_off(victim):
        victim.linger(2)
    return NONE


def cut_the_network(victim):
    with _cut_off(victim):
        time.sleep(victim.chance.uniform(17, 22))
    return NODE_LOST


# With their weights. Those that wait for a time-out are rarer.
EVERYWHERE = {
    kill_a_rank: 6,
    kill_two_ranks: 2,
    stop_a_rank: 1,
    pause_a_rank: 2,
    kill_a_fork_server: 2,
    stop_a_fork_server: 1,
    kill_an_agent: 2,
    kill_the_coordinator: 2,
    kill_an_agent_during_a_restart: 2,
    pause_an_agent: 2,
    stop_an_agent: 1,
    pause_the_driver: 2,
    kill_the_driver: 2,
}
OF_NETWORK = {cut_the_network_briefly: 3, cut_the_network: 1}
