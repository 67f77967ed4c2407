"""Wrong bytes on a socket end that connection, in little memory. The job and its neighbour go on."""

import contextlib
import json
import signal
import socket
import struct
import threading
import urllib.parse

import pytest
from fuzzing import altered, chances, garbled, mistyped
from harness import PATIENCE, reserved_port, until
from test_damaged_stores import limit_memory

FLOW = """
    @ol.task(gang=ol.Torch(procs_per_node=1), resources=ol.Resources(cpu="100m"))
    def hold(number: int) -> int:
        place = __import__("json").loads(os.environ["OARLOCK_CONTEXT"])
        probe.note("up", number=number, port=int(os.environ["MASTER_PORT"]), job=place["job_id"], **place["engine"])
        probe.wait_for("go")
        print("line")
        ol.log(loss=number)
        return number * 10
    @ol.workflow
    def main() -> list[int]:
        return [*hold.map([1, 2]), hold(3)]
"""
TORCH_HELLO = b"\0\xce\xf7\x85\x3c"


def strings(*texts):
    return b"".join(struct.pack("<Q", len(text)) + text for text in texts)


def lines(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


ONE, TWO = struct.pack("<Q", 1), struct.pack("<Q", 2)
TORCH_REQUESTS = [
    *(bytes([kind]) + strings(b"key", b"7") for kind in (1, 9, 14)),
    *(bytes([kind]) + strings(b"key") for kind in (3, 8, 15, 16)),
    *(bytes([kind]) + strings(b"key") + ONE for kind in (4, 18)),
    *(bytes([kind]) + TWO + strings(b"key", b"other") for kind in (5, 6, 10)),
    *(
        b"\2" + strings(b"key", b"7", b"8"),
        b"\x0b" + ONE + strings(b"other", b"7"),
        b"\7",
        b"\x0c",
        b"\x0dping",
        b"\x11",
    ),
]
HOROVOD_REQUESTS = [
    b"PUT /global/0 HTTP/1.1\r\nContent-Length: 4\r\n\r\nhere",
    b"GET /global/0 HTTP/1.1\r\n\r\n",
    b"DELETE /global/0 HTTP/1.1\r\n\r\n",
]


def connect(address):
    connection = socket.socket(socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(address)
    return connection


def exchange(address, *pieces):
    """What the server says before it hangs up, which it may do at any point."""
    reply = b""
    with connect(address) as connection, contextlib.suppress(ConnectionError):
        for piece in pieces:
            connection.sendall(piece)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while data := connection.recv(1 << 16):
            reply += data
    return reply


def flood(address, start=b""):
    """More than the memory cap, with no end of a line."""
    exchange(address, start, *[b"x" * (1 << 20)] * 600)


@pytest.fixture
def held(project):
    """One of two jobs that are under way. Both must finish, and so must the one that follows them."""
    project.flow(FLOW)
    run = project.start("oarlock", "run", "flow.py", "main", preexec_fn=limit_memory)
    yield project.notes("up", 2)[0]
    project.write("go", "")
    assert run.finish().out.splitlines()[-1] == "[10, 20, 30]"
    assert "panicked" not in run.err
    assert [len(job["attempts"]) for job in project.show()["jobs"]] == [1, 1, 1]


def test_the_coordinator_s_port(held):
    address = "127.0.0.1", held["port"]
    for chance in chances(250):
        requests = b"".join(chance.sample(TORCH_REQUESTS, 3))
        exchange(address, TORCH_HELLO, garbled(requests, chance))
        exchange(address, garbled(chance.choice(HOROVOD_REQUESTS), chance))
        # A stranger gets a greeting, a nonce and no proof.
        reply = exchange(address, b"O", garbled(b"ARLOCK\r\n\r\n" + chance.randbytes(64), chance))
        assert not any(reply[11 + 32 :])
    for start in b"", b"GET /", b"OARLOCK\r\n\r\n", TORCH_HELLO + b"\1" + struct.pack("<Q", 1 << 30):
        flood(address, start)
    assert exchange(address, TORCH_HELLO, b"\1", strings(b"a", b"b"), b"\3", strings(b"a")) == strings(b"b")
    exchange(address, HOROVOD_REQUESTS[0])
    assert exchange(address, HOROVOD_REQUESTS[1]).endswith(b"\r\n\r\nhere")


def test_a_length_that_is_only_claimed_takes_no_memory(held):
    address = "127.0.0.1", held["port"]
    with contextlib.ExitStack() as waiting:
        for _ in range(64):
            waiting.enter_context(connect(address)).sendall(
                b"PUT /a HTTP/1.1\r\nContent-Length: 16000000\r\n\r\n"
            )
            waiting.enter_context(connect(address)).sendall(
                TORCH_HELLO + b"\1" + struct.pack("<Q", 200 << 20)
            )
        assert exchange(address, TORCH_HELLO, b"\x0dping") == b"ping"


def test_the_agent_s_socket(held):
    address = "\0" + held["desk"]
    snapshot = {"series": "0", "index": 1, "step": 1, "world_size": 1, "keep": 2, "urgency": "soon"}
    rank, watcher = ({"attempt": 0, "rank": 0, "is_watcher": is_watcher} for is_watcher in (False, True))
    conversations = [
        [rank, {"open": {"series": "0"}}, {"captured": {"snapshot": snapshot, "len": 8}}],
        [
            watcher,
            {"pulse": {"collectives": 1, "milestones": 2, "is_computing": True}},
            {"stacks": {"collectives": 1}},
        ],
    ]
    for chance in chances(200):
        messages = chance.choice(conversations)
        exchange(address, garbled(lines(*messages), chance))
        exchange(
            address, lines(*(altered(each, chance) if chance.random() < 0.5 else each for each in messages))
        )
    assert b"page" in exchange(address, lines(*conversations[0]))


def test_an_endless_line_on_the_agent_s_socket(held):
    flood("\0" + held["desk"])


def test_the_driver_s_socket(project, held):
    [address] = map(str, project.tmp.glob("oarlock-*/driver"))
    job, run = held["job"], held["job"].partition("-")[0]
    # None of these changes anything, so the result stays known.
    requests = [
        {"inspect": {"run": run}},
        {"view": {"run": run}},
        {"find": {"query": job}},
        {"flush": {"job": job}},
        {"status": {"job": job, "waiter": None}},
        {"metrics": {"job": job, "rank": 0, "system": False}},
        {"load_model": {"owner": run, "query": "net:1"}},
    ]
    replies = set()
    for chance in chances(200):
        request = chance.choice(requests)
        for data in garbled(lines(request), chance), lines(altered(request, chance)):
            replies.update(key for line in exchange(address, data).splitlines() for key in json.loads(line))
    assert replies == {"reply", "error"}


def test_the_file_that_ranks_log_to(project, held):
    logged = {"attempt": 0, "rank": 0, "micros": 1, "numbers": [["noise", 2, 3]]}
    with open(held["inbox"], "ab", buffering=0) as inbox:
        inbox.write(lines(logged | {"numbers": [["a" * 70_001, 2, 3]]}))
        for chance in chances(200):
            inbox.write(garbled(lines(logged), chance) + b"\n" + lines(altered(logged, chance)))
    project.write("go", "")
    project.oarlock("wait", "last")
    curves = json.loads(project.oarlock("metrics", held["job"], "--json", preexec_fn=limit_memory).out)
    assert [curve["values"] for curve in curves if curve["name"] == "loss"] == [[held["number"]]]


def test_a_node_that_meets_a_stranger_says_so(project):
    def answer(data):
        with listener.accept()[0] as guest, contextlib.suppress(ConnectionError):
            guest.sendall(data)
            while guest.recv(1024):
                pass

    project.write("train.py", "")
    with reserved_port() as port, socket.create_server(("127.0.0.1", port)) as listener:
        for chance in chances(4):
            greeting = chance.choice([b"", b"OARLOCK\r\n\r\n"])
            (stranger := threading.Thread(target=answer, args=[greeting + chance.randbytes(99)])).start()
            flags = "--nnodes=2", "--node-rank=1", f"--master-port={port}"
            err = project.launch(*flags, "train.py", status=2, preexec_fn=limit_memory).err
            assert f"127.0.0.1:{port}" in err
            assert ("another job" if greeting else "something other than Oarlock") in err
            stranger.join()


def test_the_web_page_s_server(project):
    project.flow(FLOW)
    project.write("go", "")
    job = project.result("hold", "--number=1")["jobs"][0]["id"]
    server = project.start("oarlock", "ui", "--port=0", preexec_fn=limit_memory)
    link = urllib.parse.urlsplit(until(lambda: server.out.endswith("\n") and server.out.strip(), "the link"))
    address = "127.0.0.1", link.port
    routes = {
        "runs": {"search": "hold", "status": "succeeded", "limit": "5"},
        "run": {"id": job},
        "curves": {"id": job, "rank": "0", "search": "loss", "from": "0", "to": "1", "system": "false"},
        "logs": {"id": job, "rank": "0", "attempt": "0", "search": "line", "lines": "5", "seen": "1"},
        "model": {"id": "net:1"},
        "metrics.csv": {"id": job},
        "file": {"hash": "ab" * 32, "name": "a.png"},
    }

    def request(route, query):
        target = f"/api/{route}?{link.query}&{urllib.parse.urlencode(query, errors='surrogateescape')}"
        return f"GET {target} HTTP/1.1\r\nHost: localhost:1\r\nConnection: close\r\n\r\n".encode()

    def status(route, query):
        with connect(address) as connection:
            connection.sendall(request(route, query))
            return connection.makefile("rb").read()[9:12]

    statuses = {}
    for chance in chances(250):
        route, query = chance.choice(list(routes.items()))
        exchange(address, garbled(request(route, query), chance))
        name = chance.choice(list(query))
        wrong = query | {name: mistyped(query[name], chance)}
        statuses[status(route, wrong)] = route, wrong
    flood(address, b"GET /")
    assert statuses.keys() == {b"200", b"400", b"404"}, statuses
    assert status("run", routes["run"]) == b"200"
    server.process.send_signal(signal.SIGINT)
    assert "panicked" not in server.finish(-signal.SIGINT).err
