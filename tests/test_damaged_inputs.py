"""Whatever a user's flags and settings hold, they are read or refused in plain words, in little memory."""

import pytest
from fuzzing import assert_clean, chances, forker, garbled, mistyped

FLOW = """
    import datetime, decimal, enum, pathlib
    class Optimizer(enum.Enum):
        SGD = "sgd"
    @dataclasses.dataclass
    class Hyper:
        lr: float = 0.1
        layers: tuple[int, ...] = (8,)
        optimizer: Optimizer = Optimizer.SGD
    @ol.workflow
    def main(
        steps: int = 0, hp: Hyper = Hyper(), weights: dict[str, float] = {}, limit: int | str | None = 5,
        patience: datetime.timedelta | None = None, day: datetime.date | None = None, prices: set[decimal.Decimal] = set(),
        home: pathlib.Path | None = None, data: ol.File | None = None, names: set = set(), extra=None,
    ):
        pass
"""
SDK = "import oarlock._calls, oarlock._command.flags"
CONFIGS = {
    "c.yaml": "steps: 1e3\nextra: &a {lr: 1e-3, layers: !!python/tuple [2, 3]}\nhp:\n  <<: *a\n  optimizer: 'sgd'\n"
    "weights: {a: 2}\nlimit: |\n  text\npatience: 1h 30m\nprices:\n- 1.5\nnames: [a, 1]\n",
    "c.toml": 'steps = 1_000\nweights.a = 2\nday = 2027-01-31\nhome = "~/x"\n[hp]\nlayers = [2, 3]\n[[extra]]\na = "\\u00e9"\n',
    "c.json": '{"steps": 1000, "hp": {"lr": 1e-3, "layers": [2, 3]},\n"limit": null, "data": "flow.py", "extra": [{"a": "\\u00e9"}]}',
}
INPUTS = [
    *("--steps=1e3", "--hp={lr: 0.1, layers: [2]}", "--hp.layers=2,3", "--weights.a=2", "--patience=90s"),
    *(
        "--day=2027-01-31",
        "--prices=1.5,2",
        "--home=~/x",
        "--data=flow.py",
        "--names=[a, 1]",
        "--extra=[1, {a: b}]",
    ),
]
LAUNCH_FLAGS = {
    "nnodes": "1:4",
    "nproc-per-node": "2",
    "rdzv-endpoint": "[::1]:29400",
    "rdzv-conf": "join_timeout=1h,keep_alive_interval=5,keep_alive_max_attempt=3,is_host=1",
    "max-restarts": "3",
    "stall-timeout": "1h 30m",
    "shutdown-timeout": "0.5",
    "signals-to-handle": "SIGTERM,SIGINT",
    "local-ranks-filter": "0,1",
    "tee": "0:1,1:3",
    "duplicate-stdout-filters": "a,,b,c",
}
PROFILES = {
    "slurm": 'time = "4h"\nmemory = "8Gi"\ncpus = 2\ngpus = 1\ngrace = 30\nsetup = ["true"]\nsbatch = ["--exclusive"]\nvenv = "~/v"\n',
    "kubernetes": 'grace = "1m"\nmax_source = "100Mi"\nlabels.a = "b"\npod = {tolerations = [{key = "a"}]}\n',
}
AWS_CONFIG = b"# mine\n[profile lab]\nregion = eu-west-1\nservices = own\n[services own]\ns3 =\n  endpoint_url = http://127.0.0.1\n"


@pytest.fixture
def cases(project):
    project.flow(FLOW)
    with forker(project, SDK) as cases:
        yield cases


def dry_run(cases, *words):
    return cases.oarlock("run", "--dry-run", "flow.py", "main", *words)


@pytest.mark.parametrize("name", CONFIGS)
def test_config_files(project, cases, name):
    def read(data):
        (project.dir / name).write_bytes(data)
        return data, dry_run(cases, "--config", name)

    whole = CONFIGS[name].encode()
    assert read(whole)[1].status == 0
    assert_clean(read(garbled(whole, chance)) for chance in chances(15))


def test_a_function_s_flags(cases):
    assert dry_run(cases, *INPUTS).status == 0
    words = ["--home=~no one/x", *(mistyped(chance.choice(INPUTS), chance) for chance in chances(30))]
    assert_clean((word, dry_run(cases, "--", word)) for word in words)


def test_the_flags_of_launch(cases):
    def read(flags):
        words = (f"--{name}={value}" for name, value in flags.items())
        return cases.oarlock("launch", "--dry-run", "--rdzv-backend=c10d", *words, "flow.py")

    assert read(LAUNCH_FLAGS).status == 0
    changes = [
        {name: mistyped(value, chance)} for chance in chances(8) for name, value in LAUNCH_FLAGS.items()
    ]
    assert_clean((change, read(LAUNCH_FLAGS | change)) for change in changes)


def test_names_of_runs_and_models_and_ages(project, cases):
    project.launch("--no-python", "true")
    job = project.show()["jobs"][0]["id"]
    commands = [
        ("show", job),
        ("logs", "last-true"),
        ("models", "net:3"),
        ("gc --dry-run --older-than", "30d"),
    ]
    lines = [[*words.split(), mistyped(last, chance)] for chance in chances(15) for words, last in commands]
    assert_clean((line, cases.oarlock(*line)) for line in lines)


def test_durations_and_amounts_in_a_task_s_options(cases):
    code = """if True:
        import oarlock as ol
        try:
            name, text = sys.argv[1:]
            ol.task(print).options(timeout=text) if name == "timeout" else ol.Resources(**{name: text})
        except ValueError as error:
            print("error:", error, file=sys.stderr)
            sys.exit(2 if name in str(error) else 1)
    """
    options = {"timeout": "1h 30m", "memory": "1.5 Gi", "cpu": "500m"}
    pairs = [(name, mistyped(text, chance)) for chance in chances(15) for name, text in options.items()]
    assert_clean((pair, cases.python(code, *pair)) for pair in pairs)


@pytest.mark.parametrize("backend", PROFILES)
def test_profiles(project, cases, backend):
    def read(data):
        (project.dir / "oarlock.toml").write_bytes(data)
        # Kubernetes' preview would ask a cluster.
        words = ["launch", "--on=far", "--dry-run", "flow.py"] if backend == "slurm" else ["ls", "--on=far"]
        return data, cases.oarlock(*words)

    whole = f'[profiles.far]\nbackend = "{backend}"\n{PROFILES[backend]}'.encode()
    assert read(whole)[1].status == 0
    assert_clean(read(garbled(whole, chance)) for chance in chances(40))


def test_aws_s_settings(project, cases):
    file = project.base / "config"
    env = {"AWS_CONFIG_FILE": str(file), "AWS_SHARED_CREDENTIALS_FILE": str(file), "AWS_PROFILE": "lab"}

    def read(data):
        file.write_bytes(data)
        # A dry run reads the files to name the store's mirror, and connects to nothing.
        return data, cases.oarlock("launch", "--dry-run", "flow.py", OARLOCK_STORE="s3://bucket/x", **env)

    assert read(AWS_CONFIG)[1].status == 0
    assert_clean(read(garbled(AWS_CONFIG, chance)) for chance in chances(40))
