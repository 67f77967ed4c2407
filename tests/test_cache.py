"""What reruns a cached task, what does not, and how a miss is explained."""

import textwrap

import pytest

pytestmark = pytest.mark.stores

TASKS = """
import dataclasses, oarlock as ol, probe, fancy
import helpers
from pack.deep import offset

SCALE = 2
UNUSED = 1

@dataclasses.dataclass
class Result:
    total: int
    unit: str = "m"

def local(x):
    # a comment
    return x + 100

@ol.task(cache=True, retries=0, env={"MODE": "a"}, version=1, gang=ol.Torch(procs_per_node=1))
def count(data: ol.File, n: int = 1) -> Result:
    probe.ran("count")
    import lazy
    return Result(local(helpers.weigh(len(data.read_text())) * SCALE + offset() + lazy.EXTRA + n + fancy.BONUS))

@ol.task(cache=True)
def other():
    return helpers.spare() + UNUSED
"""
MAIN = """
@ol.workflow
def main(n: int = 1):
    return count(ol.File("data.txt"), n)
"""


@pytest.fixture(params=["script", "module"])
def counting(project, request):
    """The task travels by value from the script, and by name from a module."""
    project.write("data.txt", "abc")
    project.write(
        "helpers.py", "FACTOR = 3\ndef weigh(x):\n    return x * FACTOR\ndef spare():\n    return 5\n"
    )
    project.write("pack/__init__.py", "")
    project.write("pack/deep.py", "from . import base\ndef offset():\n    return base.OFFSET\n")
    project.write("pack/base.py", "OFFSET = 10\n")
    project.write("lazy.py", "EXTRA = 1000\n")
    project.library("fancy", "BONUS = 0")
    project.write("../site-packages/fancy-1.0.dist-info/RECORD", "fancy.py,,\n")
    if request.param == "module":
        project.write("tasks.py", TASKS)
    project.flow((TASKS if request.param == "script" else "from tasks import count\n") + MAIN)
    project.home = "flow.py" if request.param == "script" else "tasks.py"
    assert project.result("main")["result"] == {"total": 1129, "unit": "m"}
    assert project.show()["jobs"][0]["miss"] == ["the cache has no result of this task"]
    project.forget_notes()
    return project


def edit(project, name, old, new):
    file = project.dir / (name or project.home)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_each_edit_that_matters_reruns_the_task_and_is_named(counting):
    for file, old, new, total, named in [
        (None, "+ n +", "+ 2 * n +", 1130, "function count"),
        (None, "x + 100", "x + 200", 1230, "function local"),
        (None, "SCALE = 2", "SCALE = 3", 1239, "constant SCALE"),
        (None, 'unit: str = "m"', 'unit: str = "k"', 1239, "class Result"),
        ("helpers.py", "x * FACTOR", "x + FACTOR", 1230, "function helpers.weigh"),
        ("helpers.py", "FACTOR = 3", "FACTOR = 4", 1233, "constant helpers.FACTOR"),
        ("helpers.py", "def spare", "FACTOR += 1\ndef spare", 1236, "constant helpers.FACTOR"),
        ("pack/base.py", "10", "20", 1246, "constant pack.base.OFFSET"),
        ("lazy.py", "1000", "2000", 2246, "constant lazy.EXTRA"),
        ("data.txt", "abc", "xyz", 2246, "input data"),
        (None, '"MODE": "a"', '"MODE": "b"', 2246, "env MODE"),
        (None, "version=1", "version=2", 2246, "version changed from 1 to 2"),
        (
            None,
            "procs_per_node=1",
            "procs_per_node=2",
            2246,
            "gang size changed from 1 node of 1 rank to 1 node of 2 ranks",
        ),
    ]:
        edit(counting, file, old, new)
        run = counting.result("main")
        reasons = [reason.replace("tasks.", "").removesuffix(" changed") for reason in run["jobs"][0]["miss"]]
        assert (run["result"]["total"], named in reasons, len(reasons) <= 2) == (total, True, True), (
            named,
            reasons,
        )
    counting.result("main", "--n=5")
    assert "miss: input n changed" in counting.oarlock("show", "last").out


def test_other_edits_do_not(counting):
    for file, old, new in [
        (None, "# a comment", "# another comment\n    # that moves every line"),
        (None, "SCALE = 2", "# more lines\n\n\nSCALE = (2)"),
        (None, "helpers.spare() + UNUSED", "helpers.spare() - UNUSED"),
        (None, "UNUSED = 1", "UNUSED = 2"),
        (None, "retries=0", "retries=3, timeout='1h'"),
        ("helpers.py", "return 5", "return 6  # unreached"),
        ("data.txt", "abc", "abc"),
        ("flow.py", '"data.txt"), n)', '"data.txt"))'),
    ]:
        edit(counting, file, old, new)
        [job] = counting.result("main")["jobs"]
        assert (job["cached"], job["miss"], counting.ran()) == (True, [], []), old


def test_a_librarys_version_and_the_kind_of_device_count(counting):
    site = counting.base / "site-packages"
    (site / "fancy-1.0.dist-info").rename(site / "fancy-1.1.dist-info")
    assert counting.result("main")["jobs"][0]["miss"] == ["library fancy changed from 1.0 to 1.1"]
    [reason] = counting.result("main", env={"CUDA_VISIBLE_DEVICES": "0"})["jobs"][0]["miss"]
    assert reason.startswith("device changed from CPU to GPU")
    assert not counting.result("main", "--no-cache")["jobs"][0]["cached"]
    assert counting.ran() == ["count"] * 3


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("", "return __import__('importlib').import_module('zoo').Net().size"),
        ("import zoo, pydoc", "zoo.other(); return pydoc.locate('zoo.' + 'Net')().size"),
        ("import zoo", "return getattr(zoo, 'N' + 'et')().size"),
        ("import zoo", "return zoo.by_name('Net')().size"),
        ("import zoo", "return zoo.REGISTRY['made']()"),
        ("import zoo", "return zoo.Base.__subclasses__()[0]().size"),
        ("import zoo, builder", "return builder.build(zoo, 'Net').size"),
        (
            "import multiprocessing, builder",
            "return multiprocessing.get_context('fork').Pool(1).apply(builder.load, ['zoo'])",
        ),
        ("from star import *", "return Net().size"),
        ("import zoo; net = zoo.Net()", "return net.size"),
        ("import zoo, functools; make = functools.partial(zoo.Net)", "return make().size"),
        ("import zoo; inner = ol.task(lambda: zoo.Net().size)", "return inner()"),
        ("inner = ol.task(lambda: __import__('zo' + 'o').Net().size)", "return inner()"),
    ],
)
def test_code_that_is_reached_indirectly_counts(project, top, body):
    zoo = """
        REGISTRY = {}
        def register(fn):
            REGISTRY[fn.__name__] = fn
        @register
        def made():
            return Net().size
        class Base:
            pass
        class Net(Base):
            size = 1
        def other():
            pass
        def by_name(name):
            return globals()[name]
    """
    project.write("zoo.py", zoo if "REGISTRY" in body else zoo.replace("@register", ""))
    project.write(
        "builder.py",
        "def build(m, name): return m.__dict__[name]()\ndef load(name): return __import__(name).Net.size",
    )
    project.write("own-1.0.dist-info/RECORD", "unrelated.py,,\n")
    project.write("star.py", "from zoo import *")
    project.flow(f"{top}\n@ol.task(cache=True)\ndef size():\n    {body}\n")
    assert [project.result("size")["jobs"][0]["cached"] for _ in range(2)] == [False, True]
    edit(project, "zoo.py", "size = 1", "size = 2")
    assert project.result("size")["result"] == 2


def test_constants_that_a_module_computes_count(project):
    project.write(
        "settings.py",
        "import os\nRATE = open('rate.txt').read()\ndef mode(name=os.environ['MODE']):\n    return name",
    )
    project.flow(
        "import settings\n@ol.task(cache=True)\ndef read():\n    return settings.RATE + settings.mode()"
    )
    for rate, mode in ("1", "a"), ("2", "a"), ("2", "b"):
        project.write("rate.txt", rate)
        assert project.result("read", env={"MODE": mode})["result"] == rate + mode


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("RATE = json.load(open('rate.json'))", "RATE"),
        ("class Config:\n    class Train:\n        _rate = int(os.environ['RATE'])", "Config.Train._rate"),
        ("class Config(typing.NamedTuple):\n    rate: int = int(os.getenv('RATE'))", "Config().rate"),
        (
            "def by(k): return lambda f: lambda: k\n@by(int(os.environ.get('RATE')))\ndef rate(): pass",
            "rate()",
        ),
        ("RATE = len(os.listdir('shards'))", "RATE"),
    ],
)
def test_what_a_module_reads_as_a_rank_imports_it_counts(project, module, use):
    project.write("settings.py", f"import json, os, typing\nOTHER = os.environ['OTHER']\n{module}")
    project.flow(f"@ol.task(cache=True)\ndef read():\n    import settings\n    return settings.{use}")
    for other, rate, is_cached in ("a", 1, False), ("b", 1, True), ("b", 2, False):
        project.write("rate.json", str(rate)), project.write(f"shards/{rate}", "")
        run = project.result("read", env={"RATE": str(rate), "OTHER": other})
        assert (run["result"], run["jobs"][0]["cached"]) == (rate, is_cached)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("config.LR = 1.0", "LR"),
        ("config.CFG.depth = 9", "CFG"),
        ("open('file.json', 'w').write('[2]')", "LOADED"),
    ],
)
def test_a_constant_that_the_ranks_would_not_get_is_an_error(project, change, name):
    config = """
        import dataclasses, json, os
        @dataclasses.dataclass
        class Config:
            depth: int = 1
        LR, SEEN, REGISTRY = 0.1, {}, {"len": len}
        CFG = Config()
        LOADED = json.load(open("file.json"))
        RANK = os.environ.get("RANK")
    """
    project.write("config.py", config), project.write("file.json", "[1]")
    project.flow(
        f"""
        import config
        @ol.task(gang=ol.Torch(), cache=True)
        def train(n):
            probe.ran("train")
            return config.LR, config.CFG.depth, config.LOADED, config.RANK, len(config.SEEN), len(config.REGISTRY)
        @ol.workflow
        def main():
            config.SEEN["x"] = config.REGISTRY["max"] = max
            assert train(0) == (0.1, 1, [1], "0", 0, 1)
            {change}
            train(0)
        """
    )
    assert f"config.{name} has another value in the caller" in project.result("main", status=1)["error"]
    assert project.ran() == ["train"]


def test_a_file_that_a_task_passes_on_counts_for_that_task(project):
    project.flow(
        "read = ol.task(lambda file: file.read_text())\nparent = ol.task(lambda: read(ol.File('data.txt')), cache=True)"
    )
    for text, is_cached in ("a", False), ("a", True), ("b", False):
        project.write("data.txt", text)
        run = project.result("parent")
        assert (run["result"], run["jobs"][0]["cached"]) == (text, is_cached)


@pytest.mark.frameworks
def test_ordinary_classes_of_the_script_do_not_miss(project):
    project.flow(
        """
        import argparse, attrs, collections, functools, pydantic
        T = typing.TypeVar("T")
        class Checked(pydantic.BaseModel):
            rate: float = 1
            @pydantic.field_validator("rate")
            @classmethod
            def positive(cls, rate):
                return abs(rate)
        @attrs.frozen
        class Frozen:
            x: int = 1
        class Link(typing.Generic[T]):
            def __init__(self, next: T):
                self.next = next
            @functools.cached_property
            def lazy(self):
                return 1
        words = {"alpha", "beta", "gamma", "delta"}
        chain = functools.reduce(lambda link, _: Link(link), range(200), None)
        values = Checked(), Frozen(), chain, collections.Counter(words), argparse.Namespace(**dict.fromkeys(words))
        look = ol.task(lambda value: 1, cache=True)
        main = ol.workflow(lambda: look.map(values))
        """
    )
    project.result("main")
    assert [job["miss"] for job in project.result("main")["jobs"]] == [[]] * 5


def test_equal_values_have_one_key_whatever_the_hash_seed_and_others_do_not(project):
    project.flow(
        """
        @dataclasses.dataclass(frozen=True)
        class Tags:
            names: frozenset[str]
        WORDS = {"alpha", "beta", "gamma", "delta", "epsilon"}
        @ol.task(cache=True)
        def look(value):
            probe.ran("look")
            return len(WORDS), "beta" in {"alpha", "beta", "gamma"}
        @ol.workflow
        def main():
            equal = [WORDS, {word: len(word) for word in WORDS}, {Tags(frozenset(WORDS)), Tags(frozenset("abc"))}]
            for value in [*equal, 1, 1.0, True, "1", [1], (1,), {1}, [[1], 2], [[1, 2]], lambda: 1, lambda: 2, 0.0, -0.0]:
                look(value)
        """
    )
    for seed, count in ("1", 16), ("2", 0), ("3", 0):
        project.result("main", env={"PYTHONHASHSEED": seed})
        assert len(project.ran()) == count


CHAIN = """
    @ol.task(cache=True)
    def make() -> ol.File:
        probe.ran("make")
        (path := ol.context().workdir / "data.txt").write_text("x" * 5000)
        return ol.File(path)
    @ol.task
    def read(file: ol.File) -> int:
        return file.read_text().count("x")
    @ol.workflow
    def main():
        return read.submit(make.submit())
"""


@pytest.mark.parametrize("damage", ["delete", "cut", "flip", "entry"])
def test_a_damaged_or_missing_blob_is_a_miss(project, damage):
    project.flow(CHAIN)
    project.result("main")
    [blob] = [key for key, size in project.store.sizes("blobs").items() if size == 5000]
    if damage == "entry":
        for key in project.store.sizes("cache"):
            project.store.write(key, project.store.read(key).replace(b"data.txt", b"dada.txt"))
    elif damage == "delete":
        project.store.delete(blob)
    else:
        project.store.write(blob, b"x" * 4999 + b"y" * (damage == "flip"))
    project.store.move_to_another_machine()
    run = project.result("main")
    assert (run["result"], project.ran()) == (5000, ["make"] * 2)
    assert damage == "entry" or "missing or damaged" in run["jobs"][0]["miss"][0]
    project.store.move_to_another_machine()
    assert (project.result("main")["result"], project.ran()) == (5000, [])


def test_a_task_whose_input_comes_out_the_same_is_still_cached(project):
    project.flow(CHAIN.replace("@ol.task\n", "@ol.task(cache=True)\n"))
    project.result("main")
    edit(project, "flow.py", '"x" * 5000', '"xx" * int("2500")')
    assert [job["cached"] for job in project.result("main")["jobs"]] == [False, True]
    edit(project, "flow.py", "read.submit(make.submit())", "read(make())")
    assert [job["cached"] for job in project.result("main")["jobs"]] == [True, True]


def test_data_that_is_not_copied_is_known_by_its_sizes_and_times(project):
    project.write("big/a.txt", "one")
    project.flow(
        """
        @ol.task(cache=True)
        def point() -> ol.Dir:
            return ol.Dir("big", copy=False)
        @ol.task(cache=True)
        def read(data: ol.Dir):
            return str(data), (data / "a.txt").read_text()
        main = ol.workflow(lambda: read(point()))
        """
    )
    assert project.result("main")["result"] == [str(project.dir / "big"), "one"]
    assert [job["cached"] for job in project.result("main")["jobs"]] == [True, True]
    project.write("big/a.txt", "two")
    assert project.result("main")["result"][1] == "two"
    assert project.store.sizes("blobs") == {}


def test_failures_and_handles_are_not_cached(project):
    body = """
        @ol.task(cache=True)
        def starter() -> ol.Job:
            probe.ran("starter")
            return ol.task(print).submit()
        @ol.task(cache=True)
        def bad():
            probe.ran("bad")
            raise KeyError
        main = ol.workflow(lambda: (starter().wait(), bad.submit().wait()))
    """
    project.flow(textwrap.dedent(body))
    project.result("main"), project.result("main")
    assert project.ran() == ["bad", "bad", "starter", "starter"]


def test_a_result_is_not_cached_if_its_uncopied_input_changed_after_the_call(project):
    project.write("big.txt", "one")
    project.flow(
        """read = ol.task(lambda file: open(file, "a").write("more"), cache=True, name="read")\nread(ol.File("big.txt", copy=False))"""
    )
    assert "big.txt has changed since the call" in project.run("python", "flow.py").err
    assert project.store.sizes("cache") == {}
