"""Values come back as they went in, and wrong ones are named before anything starts."""

import json
import os
import textwrap

import pytest

pytestmark = pytest.mark.stores

TYPES = """
    import collections, datetime, enum, fractions, pathlib
    class Kind(enum.Enum):
        A = 1
        B = "b"
    class Bits(enum.Flag):
        X = 1
        Y = 2
    class Pair(typing.NamedTuple):
        a: int
        b: float = 0.5
    @dataclasses.dataclass(frozen=True)
    class Inner:
        size: int
        kind: Kind = Kind.A
    @dataclasses.dataclass(slots=True)
    class Slotted:
        x: int
    @dataclasses.dataclass
    class Config:
        inner: Inner
        rates: dict[str, list[float]] = dataclasses.field(default_factory=dict)
        name: typing.Literal["x", "y"] | None = None
    class Row(typing.TypedDict):
        id: int
    @ol.task(cache=True)
    def echo(value):
        return value
"""


def check(project, body):
    """Runs twice, so that the second process gets the first one's results from the store."""
    project.flow(textwrap.dedent(TYPES) + textwrap.dedent(body))
    project.run("python", "flow.py")
    project.store.move_to_another_machine()
    project.run("python", "flow.py")
    return project.show()


def test_plain_data_and_objects_come_back_exactly(project):
    run = check(
        project,
        """
        deep = []
        for _ in range(100):
            deep = [deep]
        values = [
            None, True, 1, 1.0, -0.0, 2**64, -(10**400), 0.1 + 0.2, float("inf"), float("nan"), 1j, "", "é\\0\\n", "\\udcff", b"\\xff",
            bytearray(b"a"), (), (1, [2, (3,)]), {1, 2}, frozenset({(1, 2)}), {"b": 1, "a": 2}, {"$": "tuple"}, {1: 2, (3,): None},
            [1, 2.0, True], list(range(3000)), collections.OrderedDict(b=1), collections.Counter("aab"), collections.deque([1], 4),
            Kind.B, Bits.X | Bits.Y, Pair(1), Slotted(2), Config(Inner(3), {"a": [1.5]}), pathlib.Path("a/b"),
            datetime.datetime(2027, 1, 2), fractions.Fraction(1, 3), range(3), Pair, deep,
        ]
        @ol.workflow
        def main():
            for sent, got in zip(values, echo.map(values), strict=True):
                assert (type(got), repr(got)) == (type(sent), repr(sent)) and (got == sent or got != got), (sent, got)
            shared, loop = [], {}
            loop["self"] = loop
            a, b, c = echo([shared, shared, loop])
            assert a is b and c["self"] is c and echo(lambda x: x + len(values))(1) == 40
        main()
        """,
    )
    assert all(job["cached"] for job in run["jobs"])


def test_seeded_random_values_come_back_exactly(project):
    check(
        project,
        """
        import random
        def make(rng, depth):
            leaves = [None, rng.random() < 0.5, rng.getrandbits(rng.choice([3, 70])), rng.uniform(-1e9, 1e9), rng.choice(["$", "x", "é"]), Kind.A]
            if depth == 0 or rng.random() < 0.2:
                return rng.choice(leaves)
            items = [make(rng, depth - 1) for _ in range(rng.randrange(4))]
            return rng.choice([items, tuple(items), dict(zip(rng.sample(leaves, 3), items)), Pair(items, 1), Inner(items), {leaves[2]}])
        values = [make(random.Random(seed), 4) for seed in range(60)]
        assert list(map(repr, echo.map(values))) == list(map(repr, values))
        """,
    )


@pytest.mark.frameworks
def test_arrays_tensors_frames_and_models_come_back_exactly(project):
    run = check(
        project,
        """
        import numpy as np, pandas as pd, pydantic, torch
        class Settings(pydantic.BaseModel):
            rate: float = 0.1
            tags: list[str] = []
        torch.manual_seed(0)
        grid = np.arange(24.0).reshape(2, 3, 4)
        arrays = [
            grid, grid.T, grid[:, ::2], np.array(3), np.zeros((0, 2)), grid.astype(">i2"), grid.astype(complex), np.array(["ab", "c"]),
            np.array([1], "M8[s]"), np.array([{"a": 1}]), np.zeros(2, [("a", "i4")]), np.ma.array([1, 2], mask=[0, 1]), np.arange(1 << 20),
        ]
        base = torch.randn(2, 3, 4, 5)
        tensors = [
            base, base.to(memory_format=torch.channels_last), base[:, 1], base.bfloat16(), base > 0, torch.tensor(2), torch.empty(0, 3),
            torch.ones(2, requires_grad=True) * 2, torch.nn.Parameter(base.clone()), torch.randn(3, dtype=torch.complex128).conj(),
            torch.arange(1 << 20), torch.arange(1 << 20),
        ]
        frame = pd.DataFrame({"a": [1.5, None], "b": ["x", None], "c": pd.Categorical(["u", "v"])}, pd.date_range("2027", periods=2, tz="UTC"))
        @ol.task(cache=True)
        def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: torch.nn.Module) -> tuple[torch.nn.Module, torch.optim.Adam]:
            optimizer.zero_grad()
            loss(model(torch.ones(2, 4)), torch.zeros(2, 4)).backward()
            optimizer.step()
            return model, optimizer
        @ol.workflow
        def main():
            for sent, got in zip(arrays, echo(arrays), strict=True):
                assert (type(got), got.dtype, got.shape, got.tolist(), got.flags.writeable) == (type(sent), sent.dtype, sent.shape, sent.tolist(), True)
            assert echo(grid.T).flags.f_contiguous
            back = echo(tensors)
            for sent, got in zip(tensors, back, strict=True):
                assert (type(got), got.dtype, got.requires_grad, got.stride()) == (type(sent), sent.dtype, sent.requires_grad, sent.stride())
                assert torch.equal(got, sent)
            back[0].zero_(), back[-1].zero_()
            assert not back[2].any() and back[-2].any() and echo(tensors)[-1].any()
            assert torch.equal(echo(base.to_sparse()).to_dense(), base)
            pd.testing.assert_frame_equal(echo(frame), frame)
            assert echo(Settings(tags=["a"])) == Settings(tags=["a"]) and type(echo(np.float32(2))) is np.float32

            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
            model[2].weight = model[0].weight
            optimizer, loss = torch.optim.Adam(model.parameters()), torch.nn.MSELoss()
            theirs, _ = step(*step(model, optimizer, loss), loss)
            step.fn(*step.fn(model, optimizer, loss), loss)
            assert theirs[2].weight is theirs[0].weight
            torch.testing.assert_close(theirs.state_dict(), model.state_dict())
            return {"weights": model.state_dict(), "grid": grid.T}
        main()
        """,
    )
    assert [job["miss"] for job in run["jobs"] if not job["cached"]] == []
    project.oarlock("get", "last", "out")
    load = "from safetensors.numpy import load_file as f; d = f('out/arrays.safetensors'); print(d['grid'][3, 2, 1], d['weights.0.bias'].shape)"
    assert project.run("python", "-c", load).out == "23.0 (4,)\n"


def test_files_and_directories_travel_by_content_under_their_names(project):
    project.write("data/deep/a $(x) é.txt", "a")
    project.write("data/run.sh", "#!/bin/sh\necho ran").chmod(0o755)
    (project.dir / "data/empty").mkdir()
    (project.dir / "data/link").symlink_to("run.sh")
    project.flow(
        """
        import shutil, subprocess
        @ol.task
        def look(data: ol.Dir, note: ol.File) -> tuple[list[str], str, ol.Dir, ol.File]:
            probe.wait_for("changed")
            out = ol.context().workdir / "copy"
            shutil.copytree(data, out)
            return sorted(os.listdir(data)), note.name + note.read_text() + subprocess.getoutput(str(data / "link")), ol.Dir(out), note
        @ol.workflow
        def main():
            job = look.submit(ol.Dir("data"), ol.File("data/deep/a $(x) é.txt"))
            shutil.rmtree("data")
            os.mkdir("changed")
            return job
        """
    )
    assert project.result("main")["result"][:2] == [["deep", "empty", "link", "run.sh"], "a $(x) é.txtaran"]
    project.store.move_to_another_machine()
    paths = json.loads(project.oarlock("get", "last", "out", "--json").out)
    assert paths == ["out/result.json", "out/copy", "out/a $(x) é.txt"]
    assert (project.dir / "out/copy/deep/a $(x) é.txt").read_text() == "a"
    assert os.access(project.dir / "out/copy/run.sh", os.X_OK)
    assert "exists already" in project.oarlock("get", "last", "out", status=2).err


@pytest.mark.parametrize("size", [10, 20 << 20])
def test_writing_to_an_input_spoils_nothing_else(project, size):
    project.flow(
        f"""
        @ol.task(cache=True)
        def make() -> ol.File:
            (path := ol.context().workdir / "data.bin").write_bytes(b"a" * {size})
            return ol.File(path)
        @ol.task
        def scribble(file: ol.File):
            os.chmod(file, 0o644)
            with open(file, "r+b") as opened:
                opened.write(b"b")
        job = scribble.submit(make())
        print(job.wait(), make().read_bytes()[:2])
        """
    )
    is_shared = size > 10
    assert project.run("python", "flow.py").out == f"{'failed' if is_shared else 'succeeded'} b'aa'\n"
    assert is_shared == ("wrote to data.bin" in project.oarlock("show", project.runs()[1]["run"]).out)


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        ("int", "'3'", "x must be int, and is the str '3'"),
        ("float | None", "[]", "x must be float | None, and is the list []"),
        ("Config", "Config(Inner(1.5))", "x.inner.size must be int, and is the float 1.5"),
        ("Config | None", "Config(Inner(1), {'a': [1, '2']})", "x.rates['a'][1] must be float"),
        ("Config", "Config(Inner(1), name='z')", "x.name must be 'x' | 'y' | None"),
        ("'list[Pair]'", "[Pair(1), (1, 2)]", "x[1] must be Pair, and is the tuple (1, 2)"),
        ("tuple[int, str]", "(1,)", "x must have 2 items, and has 1"),
        ("Row", "{}", "x lacks id"),
        ("Kind", "1", "x must be Kind"),
        ("ol.File", "'flow.py'", "pass oarlock.File('flow.py')"),
        ("ol.File", "ol.File('nowhere.csv')", "nowhere.csv"),
        ("ol.File", "ol.File('.')", "is a directory; use Dir"),
        ("object", "Slotted(n for n in ())", "x (a Slotted) cannot be pickled"),
        (
            "object",
            "{'a': Inner([__import__('threading').Lock()])}",
            "x['a'].size[0] (a lock) cannot be pickled",
        ),
    ],
)
def test_a_wrong_value_is_named_before_anything_starts(project, hint, value, message):
    project.flow(textwrap.dedent(TYPES) + f"@ol.task\ndef f(x: {hint}): pass\nf({value})")
    last = project.run("python", "flow.py", status=1).err.splitlines()[-1]
    assert "f(): " in last
    assert message in last
    assert project.runs() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("wrong()", "wrong(): its result[1] must be int, and is None"),
        ("ol.task(lambda: ol.Dir(ol.context().workdir, copy=False))()", "is in the job's workdir"),
        ("needs.submit(anything.submit())", "needs(): x must be int, and is the str 'text'"),
        ("needs.submit(wrong.submit())", "needs(): x must be int, and is a job that returns list[int]"),
    ],
)
def test_results_are_checked_too_and_are_not_retried(project, call, message):
    project.flow(
        f"""
        @ol.task(retries=3)
        def wrong() -> list[int]:
            return [1, None]
        anything = ol.task(lambda: "text")
        @ol.task(retries=3)
        def needs(x: int):
            probe.ran("needs")
        @ol.workflow
        def main():
            {call}
        """
    )
    run = project.result("main", status=1)
    assert message in run["error"]
    assert max(len(job["attempts"]) for job in run["jobs"]) <= 1
    assert project.ran() == []


def test_decorated_functions_and_odd_signatures_are_called_as_written(project):
    project.flow(
        """
        import functools
        def with_scale(fn):
            return functools.wraps(fn)(lambda *args, **kwargs: fn(10, *args, **kwargs))
        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        UNSET = object()
        @ol.task
        def odd(a: int, /, *rest: str, flag=UNSET, limit: int = None, **more: int):
            return a, rest, flag is UNSET, limit, more, fib(40)
        @ol.task
        @with_scale
        def scaled(scale: int, x: int) -> int:
            return scale * x
        print(odd(1, "p", "q", limit=None, a=2, self=3), scaled(4))
        """
    )
    assert (
        project.run("python", "flow.py").out
        == "(1, ('p', 'q'), True, None, {'a': 2, 'self': 3}, 102334155) 40\n"
    )


def test_a_task_and_the_functions_that_it_is_given_share_the_scripts_globals(project):
    project.flow(
        """
        SCALE = 1
        class Model:
            def scaled(self):
                return SCALE
        def small():
            return -SCALE
        @ol.task
        def train(model, callback, name):
            global SCALE
            SCALE = 5
            return model.scaled(), callback(), globals()[name](), lambda: SCALE
        *values, theirs = train(Model(), lambda: SCALE, "small")
        print(values, theirs(), SCALE)
        """
    )
    assert project.run("python", "flow.py").out == "[5, 5, -5] 5 1\n"


def test_a_returned_path_follows_from_its_content_until_it_is_written_to(project):
    project.flow(
        """
        @ol.task
        def make() -> ol.Dir:
            (ol.context().workdir / "a.txt").write_text("a")
            return ol.Dir(ol.context().workdir)
        first, second = make(), make()
        (second / "mine.txt").write_text("mine")
        print(first == second, os.listdir(make()), (first / "mine.txt").read_text())
        """
    )
    assert project.run("python", "flow.py").out == "True ['a.txt'] mine\n"
