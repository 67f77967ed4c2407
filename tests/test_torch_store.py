"""The agent's `TCPStore` server, beside PyTorch's own."""

import socket

import pytest

EXERCISE = """
    import datetime, os, threading
    import torch.distributed as dist
    import probe

    def connect(port):
        return dist.TCPStore("localhost", port, None, False, datetime.timedelta(seconds=30))

    def exercise(port):
        store, other, brief = connect(port), connect(port), datetime.timedelta(seconds=0.2)

        def while_waiting(wait, act):
            thread = threading.Timer(0.05, act)
            thread.start()
            return wait(), thread.join()

        calls = [
            lambda: store.set("a", "1"), lambda: store.get("a"), lambda: store.add("a", 41), lambda: store.add("n", -3),
            lambda: store.append("a", "x"), lambda: store.append("new", "y"), lambda: store.multi_get(["a", "new"]),
            lambda: store.compare_set("c", "wrong", "1"), lambda: store.check(["c"]),
            lambda: store.compare_set("c", "", "1"), lambda: store.compare_set("c", "0", "2"),
            lambda: store.compare_set("c", "1", "2"), lambda: store.multi_set(["e", "big"], ["", "z" * 3_000_000]),
            lambda: (store.get("e"), len(store.get("big"))), lambda: store.check(["a", "e"]),
            lambda: store.delete_key("e"), lambda: store.delete_key("e"), lambda: store.wait(["a", "never"], brief),
            lambda: while_waiting(lambda: store.get("late"), lambda: other.set("late", "here")),
            lambda: store.queue_push("q", "1"), lambda: store.queue_push("q", "2"), lambda: store.queue_len("q"),
            lambda: [store.queue_pop("q"), store.queue_pop("q")], lambda: store.queue_pop("q", False),
            lambda: while_waiting(lambda: store.queue_pop("q"), lambda: other.queue_push("q", "3")),
            lambda: while_waiting(lambda: store.barrier("b", 2), lambda: other.barrier("b", 2)),
            lambda: store.barrier("alone", 2, brief), lambda: store.num_keys(), lambda: sorted(store.list_keys()),
        ]
        results = []
        for call in calls:
            try:
                results.append(repr(call()))
            except Exception as error:
                results.append(type(error).__name__)
        return results

    theirs = dist.TCPStore("localhost", 0, None, True, wait_for_workers=False)
    probe.note("results", ours=exercise(int(os.environ["MASTER_PORT"])), theirs=exercise(theirs.port))
"""


@pytest.mark.frameworks
def test_answers_every_request_as_pytorchs_server_does(project):
    project.write("exercise.py", EXERCISE)
    project.launch("exercise.py")
    [note] = project.notes("results")
    assert note["ours"] == note["theirs"]
    assert note["ours"][2] == "42"


@pytest.mark.frameworks
@pytest.mark.parametrize("env", [{}, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}])
def test_no_attempt_sees_a_key_of_an_earlier_one(project, env):
    project.write(
        "train.py",
        """
        import torch.distributed as dist
        import probe
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        probe.note("count", count=store.add(f"visits{probe.RANK}", 1))
        dist.barrier()
        dist.destroy_process_group()
        raise SystemExit(probe.ATTEMPT == 0)
        """,
    )
    project.launch("--nproc-per-node=2", "--max-restarts=1", "train.py", env=env)
    assert [note["count"] for note in project.notes("count")] == [1, 1, 1, 1]


def test_stray_bytes_on_the_port_harm_nothing(project):
    project.write(
        "wait.py", "import os, probe; probe.note('up', port=os.environ['MASTER_PORT']); probe.wait_for('go')"
    )
    run = project.start("oarlock", "launch", "wait.py")
    [note] = project.notes("up", 1)
    hello = b"\0\xce\xf7\x85\x3c"
    for data in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"OARLOCK\r\n\r\n" + bytes(64),
        hello + b"\x01" + b"\xff" * 8,
        hello + b"\x63",
    ):
        with socket.create_connection(("127.0.0.1", int(note["port"])), timeout=60) as stray:
            stray.sendall(data)
            while stray.recv(1024):
                pass
    project.write("go", "")
    assert "unknown request 99" in run.finish().err
