"""The SDK, through scripts that call tasks."""

import datetime
import os
import re
import signal
import textwrap
from pathlib import Path

import oarlock as ol
import pytest

HEAD = "import os, sys, oarlock as ol\nGANG = ol.Torch(nodes=2, procs_per_node=2)\n"


def script(project, body):
    return project.write("main.py", HEAD + textwrap.dedent(body))


def run(project, body, **options):
    return project.run("python", script(project, body), **options)


def test_ranks_know_their_place_and_rank_0_is_heard(project):
    done = run(
        project,
        """
        @ol.task(gang=GANG, env={"TOKEN": "hunter2"})
        def look(scale: int, *, offset: int):
            import probe
            place = ol.context()
            probe.note("place", fields={**vars(place), "workdir": str(place.workdir)}, main=place.is_main,
                       files=os.listdir(place.workdir), agent=os.getppid(), token=os.environ["TOKEN"])
            print("hello from", place.rank)
            return {"value": (place.rank + 1) * scale + offset}
        print(look(10, offset=2))
        """,
    )
    assert done.out == "hello from 0\n{'value': 12}\n"
    notes, shown = project.notes("place"), project.show()
    places = [note["fields"] for note in notes]
    assert [(each["rank"], each["node_rank"], each["local_rank"]) for each in places] == [
        (rank, rank // 2, rank % 2) for rank in range(4)
    ]
    assert {(each["world_size"], each["run_id"], each["job_id"]) for each in places} == {
        (4, shown["run"], shown["jobs"][0]["id"])
    }
    assert [(note["main"], note["files"], note["token"]) for note in notes] == [
        (n == 0, [], "hunter2") for n in range(4)
    ]
    assert (len({each["workdir"] for each in places}), len({note["agent"] for note in notes})) == (4, 2)
    assert (shown["name"], shown["result"]) == ("look", {"value": 12})
    assert project.run("oarlock", "logs", "last", "--rank=3").out == "hello from 3\n"
    assert not any(
        b"hunter2" in file.read_bytes() for file in project.dir.glob(".oarlock/**/*") if file.is_file()
    )


def test_any_rank_is_shown_on_request(project):
    body = "ol.task(lambda: print('hi'), gang=GANG)()"
    assert sorted(run(project, body, env={"OARLOCK_SHOW_RANKS": "1,3"}).out.splitlines()) == [
        "[rank 1] hi",
        "[rank 3] hi",
    ]


def test_a_task_without_a_gang_is_one_plain_process(project):
    done = run(
        project, "print(ol.task(lambda: (os.environ.get('RANK'), ol.context().world_size, os.getcwd()))())"
    )
    assert done.out == f"{(None, 1, str(project.dir))}\n"


def test_the_result_is_that_of_the_lowest_rank_that_returned(project):
    done = run(
        project,
        """
        @ol.task(gang=GANG)
        def pick(first):
            if ol.context().rank < first:
                raise ol.IgnoreOutputs
            return ol.context().rank
        print(pick(2), pick(4))
        """,
    )
    assert done.out == "2 None\n"


CATCH = """
    try:
        print(train())
    except ol.TaskFailed as failed:
        print(failed.kind, failed.rank, failed.node and failed.node[-2:], repr(failed.__cause__))
        print(failed)
"""


def catch(project, definition):
    return run(project, textwrap.dedent(definition) + textwrap.dedent(CATCH)).out.splitlines()


def test_an_ordinary_error_is_retried(project):
    definition = """
        @ol.task(gang=GANG, retries=1)
        def train():
            place = ol.context()
            if (place.rank, place.attempt) == (3, 0):
                raise KeyError("flaky")
            return place.attempt
    """
    assert catch(project, definition) == ["1"]
    assert project.attempts()[0]["failure"]["message"].endswith("raised KeyError")


def test_fatal_is_not_retried(project):
    definition = """
        class BadConfig(ol.Fatal):
            pass
        @ol.task(gang=GANG, retries=5)
        def train():
            if ol.context().rank == 2:
                raise BadConfig("lr < 0")
    """
    assert catch(project, definition)[0] == "exception 2 /1 BadConfig('lr < 0')"
    assert len(project.attempts()) == 1


def test_the_caller_gets_the_original_exception_and_the_users_frames(project):
    definition = """
        import threading
        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"{loss} at {step}")
                self.lock = threading.Lock()
        @ol.task
        def train():
            raise Diverged(7, "nan")
    """
    lines = catch(project, definition)
    assert re.fullmatch(r"exception 0 \S+ Diverged\('nan at 7'\)", lines[0])
    assert [line.split()[-1] for line in lines if line.strip().startswith("File")] == ["train"]
    assert f'File "{project.dir}/main.py"' in lines[4]
    assert lines[5].strip() == 'raise Diverged(7, "nan")'


@pytest.mark.parametrize(
    ("options", "body", "kind", "words"),
    [
        ("timeout='0.5s'", "import time; time.sleep(999)", "timeout", "ran past its timeout of 0.5s"),
        ("", "sys.exit(0)", "exit", "exited with status 0 before the task returned"),
        ("retries=3", "return (n for n in ())", "exception", "its result (a generator) cannot be pickled"),
    ],
)
def test_a_task_without_a_result_fails(project, options, body, kind, words):
    lines = catch(project, f"@ol.task({options})\ndef train():\n    {body}\n")
    assert lines[0].startswith(kind)
    assert words in "\n".join(lines)
    assert len(project.attempts()) == 1


def test_a_dead_agent_is_replaced_and_costs_a_retry(project):
    body = """
        @ol.task(gang=GANG, retries=1)
        def train():
            import probe
            probe.note("up", agent=os.getppid())
            if probe.ATTEMPT == 0:
                probe.wait_for("never")
            return ol.context().attempt
        print(train())
    """
    caller = project.start("python", script(project, body))
    os.kill(project.notes("up", 4)[3]["agent"], signal.SIGKILL)
    assert caller.finish().out == "1\n"
    assert project.attempts()[0]["failure"]["kind"] == "node_lost"
    assert [note["rank"] for note in project.notes("up", attempt=1)] == [0, 1, 2, 3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_caller_stops_the_job_first(project, number):
    body = """
        @ol.task(gang=GANG)
        def train():
            import probe, signal
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, lambda got, _: sys.exit(probe.note("stopped", signal=got)))
            probe.note("up")
            probe.wait_for("never")
        train()
    """
    caller = project.start(
        "python", script(project, body), preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    project.notes("up", 4)
    caller.process.send_signal(number)
    caller.finish(-number)
    assert number == signal.SIGKILL or project.processes() == []
    project.assert_nothing_left()
    assert [note["signal"] for note in project.notes("stopped")] == [2 if number == 2 else 15] * 4
    assert project.show()["status"] == "cancelled"


def test_a_task_in_a_module_imports_it_in_each_rank_after_the_variables_are_set(project):
    project.write(
        "jobs/train.py",
        """
        import os, threading, oarlock as ol
        LOCK, AT_IMPORT = threading.Lock(), (os.environ.get("WORLD_SIZE"), os.environ.get("MODE"))
        @ol.task
        def train():
            with LOCK:
                return AT_IMPORT
        """,
    )
    done = run(
        project,
        "from jobs.train import train\nprint(train.options(gang=GANG, env={'MODE': 'x'})(), train.fn())",
    )
    assert done.out == "('4', 'x') (None, None)\n"


def test_the_scripts_own_classes_work_in_ranks_their_workers_and_results(project):
    done = run(
        project,
        """
        import dataclasses, multiprocessing
        @dataclasses.dataclass
        class Point:
            x: int
        def double(point):
            return Point(point.x * 2)
        @ol.task
        def work(point):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(double, [point])
        if __name__ == "__main__":
            print(work(Point(4)) == Point(8))
        """,
    )
    assert done.out == "True\n"


def test_tasks_run_from_threads_and_from_inside_tasks(project):
    done = run(
        project,
        """
        from concurrent.futures import ThreadPoolExecutor
        inner = ol.task(lambda n: n + 1)
        print(list(ThreadPoolExecutor().map(ol.task(lambda n: inner(n) * 10), range(3))))
        """,
    )
    assert done.out == "[10, 20, 30]\n"


def test_nodes_on_one_machine_divide_its_gpus(project):
    body = """
        @ol.task(gang=ol.Torch(nodes=2))
        def look():
            import probe
            probe.note("gpu", own=os.environ["CUDA_VISIBLE_DEVICES"].split(",")[ol.context().local_rank])
        look()
        look.options(gang=ol.Torch(nodes=2, procs_per_node=3))()
    """
    done = run(project, body, env={"CUDA_VISIBLE_DEVICES": "2,3,GPU-a1,GPU-b2"}, status=1)
    assert [note["own"] for note in project.notes("gpu")] == ["2", "3", "GPU-a1", "GPU-b2"]
    assert "grants 4 GPUs for 6 ranks" in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ol.task(lambda lr: 0, name='t')(rate=1)", "TypeError: t(): missing a required argument: 'lr'"),
        (
            "ol.task(lambda data: 0)(n for n in ())",
            "<lambda>(): data (a generator) cannot be pickled",
        ),
        (
            "import threading; L = threading.Lock(); ol.task(lambda: L)()",
            "the variable L (a lock), which <lambda> uses,",
        ),
        (
            "ol.task(print, gang=ol.Torch(nodes=99, procs_per_node=99))()",
            "cannot run 9801 ranks on one machine",
        ),
    ],
)
def test_a_call_that_cannot_work_starts_nothing(project, body, message):
    assert message in run(project, body, status=1).err.splitlines()[-1]
    assert not any(run["job_count"] for run in project.runs())


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: ol.Torch(nodes=0), ValueError, "nodes must be from 1"),
        (lambda: ol.Torch(nodes=(3, 2)), ValueError, "largest number of nodes must be from 3"),
        (lambda: ol.Torch(procs_per_node="4"), TypeError, "procs_per_node must be a whole number"),
        (lambda: ol.task(print, retries=-1), ValueError, "retries must be from 0"),
        (lambda: ol.task(print, timeout="soon"), ValueError, 'timeout: "soon" is not a duration'),
        (lambda: ol.task(print, timeout=datetime.timedelta()), ValueError, "longer than 0"),
        (lambda: ol.task(print, env={"SEED": 1}), TypeError, "'SEED' is set to int"),
        (lambda: ol.task(print, retry=1), TypeError, "no option 'retry'"),
        (lambda: ol.task("train"), TypeError, "task takes a function"),
    ],
)
def test_a_wrong_option_is_named_where_it_is_written(make, error, words):
    with pytest.raises(error, match=re.escape(words)):
        make()


def test_importing_oarlock_imports_nothing_else(project):
    code = "import sys; before = set(sys.modules); import oarlock; print(set(sys.modules) - before)"
    assert project.run("python", "-c", code).out == "{'oarlock'}\n"


def test_type_checkers_see_the_functions_own_signature(project):
    typed = "import oarlock as ol\n@ol.task(retries=1)\ndef f(n: int) -> str: return ''\nreveal_type(f(1))\nf('x')\n"
    out = project.run("mypy", project.write("typed.py", typed), status=1).out
    assert re.search(r'Revealed type is "(builtins\.)?str"', out)
    assert 'incompatible type "str"; expected "int"' in out


@pytest.mark.frameworks
def test_the_demo_learns_the_digits_on_forked_ranks(project):
    done = project.run("python", Path(__file__).parents[1] / "examples/digits.py")
    [attempt] = project.attempts()
    assert float(done.out.split()[-1]) > 0.9
    assert done.err == ""
    assert (attempt["world_size"], attempt["nodes"]) == (4, 2)
    assert [(start["mode"], start["preloaded"]) for start in attempt["starts"]] == [
        ("forked", ["torch", "sklearn"])
    ] * 2


def test_an_unpicklable_result_matters_only_if_it_is_the_one_that_counts(project):
    body = """
        @ol.task(gang=ol.Torch(procs_per_node=2))
        def train(ignore):
            place = ol.context()
            if place.rank == 1:
                import atexit
                atexit.register(os.mkdir, f"returned-{ignore}")
                return (n for n in ())
            __import__("probe").wait_for(f"returned-{ignore}")
            if ignore:
                raise ol.IgnoreOutputs
            return "fine"
        print(train(False))
        train(True)
    """
    done = run(project, body, status=1)
    assert done.out == "fine\n"
    assert "rank 1: train(): its result (a generator) cannot be pickled" in done.err.splitlines()[-1]


def test_a_plain_task_inherits_no_rank_from_the_gang_that_calls_it(project):
    body = (
        "inner = ol.task(lambda: os.environ.get('RANK'))\nprint(ol.task(lambda: inner(), gang=ol.Torch())())"
    )
    assert run(project, body).out == "None\n"
