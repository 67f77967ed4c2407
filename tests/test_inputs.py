"""A function's inputs, from flags and config files."""

import re

import pytest

FLOW = '''
    import enum, pathlib
    class Optimizer(enum.Enum):
        SGD = "sgd"
        ADAM = "adam"
    @dataclasses.dataclass
    class Hyper:
        """
        Attributes:
            lr: The step size.
        """
        lr: float = 0.1
        layers: tuple[int, ...] = (8,)
        optimizer: Optimizer = Optimizer.SGD
    @ol.workflow
    def main(
        steps: int,
        hp: Hyper = Hyper(layers=(4, 4)),
        use_amp: bool = False,
        tag: str = "",
        limit: int | None = 5,
        weights: dict[str, float] = {},
        data: ol.File | None = None,
        extra=None,
    ):
        """Trains a model.

        Args:
            steps: How long to train,
                in steps.
            use_amp: Mixed precision.
        """
        return repr((steps, hp.lr, hp.layers, hp.optimizer.name, use_amp, tag, limit, weights, data and data.name, extra))
'''
WANTED = "(1000, 0.001, (2, 3), 'ADAM', True, '1.10', None, {'a': 2.0}, None, None)\n"
YAML = "steps: 1e3\nhp:\n  lr: 1e-3  # small\n  layers: [2, 3]\n  optimizer: adam\nuse-amp: True\ntag: 1.10\nlimit:\nweights: {a: 2}\n"
TOML = 'steps = 1_000\nuse_amp = true\ntag = "1.10"\nlimit = "x"\nweights.a = 2\n[hp]\nlr = 1e-3\nlayers = [2, 3]\noptimizer = "ADAM"\n'
JSON = '{"steps": 1000, "hp": {"lr": 1e-3, "layers": [2, 3], "optimizer": "adam"},\n\t"use_amp": true, "tag": "1.10", "limit": null, "weights": {"a": 2}}'


@pytest.fixture(autouse=True)
def flow(project):
    project.flow(FLOW)


def run(project, *args, **options):
    return project.oarlock("run", "flow.py", "main", *args, **options)


def refusal(project, *args):
    done = run(project, *args, status=2)
    assert project.runs() == []
    return done.err.removeprefix("error: ").rstrip()


@pytest.mark.parametrize(
    ("args", "wanted"),
    [
        ("--steps 3", (3, 0.1, (4, 4), "SGD", False, "", 5, {}, None, None)),
        (
            "--steps=-3 --hp.lr -1e-3 --use-amp --tag=null --limit none",
            (-3, -0.001, (4, 4), "SGD", True, "null", None, {}, None, None),
        ),
        (
            "--steps 1 --steps 010 --hp.layers 1 2 --use_amp no --data flow.py",
            (10, 0.1, (1, 2), "SGD", False, "", 5, {}, "flow.py", None),
        ),
        (
            "--steps 1 --hp.layers 1,2 --weights.a.b 1 --extra [1,a,2.5,true]",
            (1, 0.1, (1, 2), "SGD", False, "", 5, {"a.b": 1.0}, None, [1, "a", 2.5, True]),
        ),
        (
            "--steps 1 --hp {optimizer:\xa0Adam} --hp.layers 7 --no-use-amp",
            (1, 0.1, (7,), "ADAM", False, "", 5, {}, None, None),
        ),
    ],
)
def test_flags_follow_the_signature(project, args, wanted):
    assert run(project, *(word.replace("\xa0", " ") for word in args.split(" "))).out == f"{wanted}\n"


@pytest.mark.parametrize(("name", "text"), [("c.yaml", YAML), ("c.toml", TOML), ("c.JSON", JSON)])
@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_read_the_same_however_they_were_saved(project, name, text, saved):
    (project.dir / name).write_bytes((text if saved == "utf-8" else text.replace("\n", "\r\n")).encode(saved))
    assert (
        project.oarlock("run", "--config", name, "flow.py", "main", *["--limit=null"] * (text is TOML)).out
        == WANTED
    )


def test_flags_win_over_the_file_field_by_field_and_options_may_come_last(project):
    project.write(
        "c.yml",
        "weights: &w {a: 1, b: 2}\nextra:\n  <<: *w\n  b: 'no'\nsteps: 1\nhp.lr: 0.5\nhp:\n  layers: !!python/tuple [9]\n",
    )
    shown = project.result("main", "--config", "c.yml", "--hp.optimizer=adam", "--weights.b=3", "--steps=2")
    assert shown["result"] == repr(
        (2, 0.5, (9,), "ADAM", False, "", 5, {"a": 1.0, "b": 3.0}, None, {"b": "no", "a": 1})
    )
    assert shown["inputs"]["hp"] == {"lr": 0.5, "layers": [9], "optimizer": "adam"}
    assert run(project, "--steps=1", "--json").out.startswith("{")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "--steps is needed: int"),
        ("--stpes 1", "there is no input --stpes; did you mean --steps?"),
        ("--steps 1 --hp.layer 1", "there is no input --hp.layer; did you mean --hp.layers?"),
        ("--steps 1 --lr 1", "there is no input --lr; did you mean --hp.lr?"),
        ("--steps 1.5", "--steps must be int, and is '1.5'"),
        ("--steps", "--steps needs a value"),
        ("--steps 1 --hp.optimizer adma", "--hp.optimizer cannot be 'adma'; did you mean ADAM?"),
        ("--steps 1 --data nope.csv", "--data: 'nope.csv' does not exist"),
        ("3", "'3' follows no flag; inputs are given as --NAME VALUE"),
    ],
)
def test_a_wrong_flag_is_named(project, args, message):
    assert refusal(project, *args.split()) == message


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", b"steps: 1\nhp:\n  lrr: 1\n", "c.yaml:3: there is no input hp.lrr; did you mean hp.lr?"),
        (
            "c.yaml",
            b"steps: 1\nhp:\n  lr: 0,1\n",
            "c.yaml:3: hp.lr must be float, and is '0,1'; write numbers with a point",
        ),
        ("c.yaml", b"steps: 1\nsteps: 2\n", "c.yaml:2: steps is given twice, first on line 1"),
        ("c.yaml", b"steps: 1\nhp:\n\tlr: 1\n", "c.yaml:3: "),
        ("c.yaml", b"steps: 1\ntag: caf\xe9\n", "c.yaml:2: this is not UTF-8 text"),
        ("c.yaml", b"steps: 1\ntag:\n", "c.yaml:2: tag must be str"),
        ("c.yaml", b"steps: 1\n---\nsteps: 2\n", "c.yaml:3: a second document begins here"),
        ("c.yaml", b"steps: !!python/object/apply:os.getpid []\n", "c.yaml:1: the tag"),
        ("c.yaml", b"steps:\xc2\xa01\ntag: a\n", "line 1 has a non-breaking space"),
        ("c.yaml", b"- 1\n", "c.yaml:1: the file must map"),
        ("c.yaml", LAUGHS.encode(), "aliases stand for more than 32 MiB"),
        ("c.json", b'{"steps": 1,\n}', "c.json:2: "),
        ("c.json", b'{"steps": 1,\n"steps": 2}', "c.json:2: steps is given twice"),
        ("c.json", b"[" * 100_000 + b"]" * 100_000, "c.json:1: values can be nested 48 deep"),
        ("c.toml", b"steps = 1\nuse_amp = True\n", "c.toml:2: "),
        ("c.ini", b"", "c.ini must end in .yaml, .yml, .toml or .json"),
        ("c.yaml", b" " * (2 << 20), "c.yaml is larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_config_file_gets_a_message_with_the_line(project, name, text, message):
    (project.dir / name).write_bytes(text)
    assert message in refusal(project, "--config", name)


def test_help_comes_from_the_signature_and_the_docstring(project):
    text = re.sub(" +", " ", run(project, "--help").out)
    assert text.startswith("Trains a model.\n\nUsage: oarlock run [OPTIONS] flow.py main [INPUTS]")
    for line in [
        "--steps <int> How long to train, in steps. [required]",
        "--hp.lr <float> The step size. [default: 0.1]",
        "--hp.layers <tuple[int, ...]> [default: (4, 4)]",
        "--hp.optimizer <SGD | ADAM> [default: SGD]",
        "--use-amp, --no-use-amp Mixed precision. [default: False]",
    ]:
        assert f" {line}\n" in text


@pytest.mark.parametrize(
    ("more", "args", "message"),
    [
        ("", "flow.py mian", "flow.py has no workflow or task mian; did you mean main?"),
        ("def plain(): pass", "flow.py plain", "is neither a workflow nor a task"),
        ("main(1)", "flow.py main", 'put that call under `if __name__ == "__main__":`'),
        ("import nothing_here", "flow.py main", "No module named 'nothing_here'"),
        ("", "nope.py main", "cannot open nope.py: No such file or directory"),
        ("", "--on hpc flow.py main --steps 1", 'there is no profile "hpc"; there is kubernetes, local'),
    ],
)
def test_a_wrong_target_is_a_wrong_call(project, more, args, message):
    project.flow(f"{FLOW}    {more}")
    assert message in project.oarlock("run", *args.split(), status=2).err


def test_a_profile_names_the_store(project):
    project.write("oarlock.toml", '[profiles.team]\nbackend = "local"\nstore = "shared"\n')
    run(project, "--steps=1", "--on", "team")
    assert project.runs() == []
    assert "main" in project.oarlock("ls", env={"OARLOCK_ON": "team"}).out
    assert (project.dir / "shared/format").exists()


@pytest.mark.frameworks
def test_a_pydantic_model_is_built_and_validated(project):
    project.flow(
        """
        import pydantic
        class Settings(pydantic.BaseModel):
            rate: float = pydantic.Field(gt=0)
            data: ol.File | None = None
        @ol.task
        def main(config: Settings) -> Settings:
            return config
        """
    )
    assert "greater than 0" in refusal(project, "--config.rate=0")
    assert project.result("main", "--config.rate=2", "--config.data=flow.py")["result"] == {
        "rate": 2.0,
        "data": {"kind": "file", "name": "flow.py"},
    }


@pytest.mark.parametrize("command", ["scale", "compile"])
def test_other_commands_list_the_inputs_too(project, command):
    project.flow("@ol.task\ndef train(epochs: int = 3): ...")
    text = project.oarlock(command, "flow.py", "train", "--help").out
    assert f"oarlock {command} [OPTIONS] flow.py train" in text
    assert "--epochs <int>  [default: 3]" in text
