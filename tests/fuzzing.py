"""Seeded damage, and a quick way to run a command on each of thousands of cases."""

import contextlib
import json
import random
import re
import subprocess
from typing import NamedTuple

from test_damaged_stores import damaged, limit_memory

# Raise it by hand to explore further. The first rounds stay the same.
ROUNDS = 1

EDGES = [
    *(
        str(number).encode()
        for number in (0, 1, -1, 2**16, 2**31, 2**32, 2**53, 2**63 - 1, 2**63, 2**64 - 1, 2**64)
    ),
    *b"1e308 1e-320 1e999999999 -0.0 nan inf snan 0x 1_ null true [] {} [[1]] '' \"\" ~ * & ! : , . - = % \\ ( ]".split(),
    *(text.encode() for text in ("", " ", "\n", "é", "²", "\u2028", "\U0001f6a3", "9" * 5000, "[" * 300)),
]

# A copy of a warm process starts ten times sooner than a new one.
FORKER = """
import json, os, signal, sys, traceback
import oarlock._engine, oarlock._native

exec(sys.argv[1])
for line in sys.stdin:
    code, words, env = json.loads(line)
    if not (child := os.fork()):
        signal.alarm(60)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for fd in 1, 2:
            os.dup2(os.open(f"../stream{fd}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), fd)
        os.environ.update(env)
        sys.argv, status = ["oarlock", *words], 0
        try:
            exec(code)
        except SystemExit as ending:
            status = ending.code
        except BaseException:
            status = traceback.print_exc() or 1
        sys.stdout.flush()
        os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def chances(cases):
    """A seeded generator for each case."""
    return map(random.Random, range(cases * ROUNDS))


def garbled(data, chance):
    """Damaged as by a disk, or with a word or a sign replaced as by a person."""
    words = list(re.finditer(rb"[\w.]+|[^\w\s]", data))
    if not words or chance.random() < 0.4:
        return damaged(data, chance)
    word = chance.choice(words)
    other = chance.choice(EDGES) if chance.random() < 0.8 else chance.choice(words)[0]
    return data[: word.start()] + other + data[word.end() :]


def mistyped(text, chance):
    """As Python reads a word of the command line, or a variable."""
    return garbled(text.encode(), chance).replace(b"\0", b"").decode(errors="surrogateescape")


def altered(value, chance):
    """Still JSON, with one part replaced or gone, so that it gets past the syntax."""
    if isinstance(value, dict | list) and value and chance.random() < 0.95:
        value = value.copy()
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.1:
            del value[key]
        else:
            value[key] = altered(value[key], chance)
        return value
    if isinstance(value, int) and chance.random() < 0.8:
        return chance.choice([0, 1, 7, -1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1])
    if isinstance(value, str) and chance.random() < 0.8:
        times = "9999-12-30T00:00:00Z", "-009999-01-03T00:00:00Z"
        return chance.choice(["", "-", "é", "aé" * 40, "a" * 70_000, "\0", value[:-1], value * 2, *times])
    return chance.choice([None, True, 0, -1.5, 1e308, "", [], {}, [value], {"$": "file"}])


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def is_clean(self):
        """It has succeeded, or has refused in words of its own."""
        is_refusal = self.status == 2 and re.search("^error: .", self.err, re.MULTILINE)
        return (self.status == 0 or is_refusal) and not re.search(
            r"(?m)Traceback|panicked|^error: [\w.]+Error", self.err
        )


class Forker:
    def __init__(self, project, server):
        self._project, self._server = project, server

    def python(self, code, *words, **env):
        print(json.dumps([code, words, env]), file=self._server.stdin, flush=True)
        status = int(self._server.stdout.readline())
        streams = (self._project.base / f"stream{fd}" for fd in (1, 2))
        return Ended(status, *(file.read_bytes().decode(errors="replace") for file in streams))

    def oarlock(self, *words, **env):
        return self.python("oarlock._engine.main()", *words, **env)


@contextlib.contextmanager
def forker(project, preload=""):
    """Each case runs in a process of its own, under the memory cap."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # OpenBLAS reserves memory for each of the machine's cores.
    env = {"OPENBLAS_NUM_THREADS": "1"}
    running = project.start("python", "-c", FORKER, preload, env=env, preexec_fn=limit_memory, **pipes)
    with running.process as server:
        yield Forker(project, server)


def assert_clean(endings):
    """`endings` pairs each case with how it ended. Some must pass and some be refused, or they prove little."""
    endings = list(endings)
    # One case for each way of failing.
    faults = {
        re.sub(r"\d+", "", ended.err[-200:]): f"{case!r:.1500}\nstatus {ended.status}: {ended.err[-1500:]}"
        for case, ended in endings
        if not ended.is_clean
    }
    assert not faults, "\n\n".join(faults.values())
    assert {ended.status for _, ended in endings} == {0, 2}
