"""The same command lines under `torchrun` and `oarlock launch`."""

import json
import socket

import pytest
from harness import reserved_port

LAUNCHERS = (["torchrun"], ["oarlock", "launch"])
REPORT = """
    import os, sys, probe
    probe.note("env", env=dict(os.environ), argv=sys.argv)
"""
# Both launchers set these, each to a value of its own.
OWN_VALUES = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}


def seen_under(project, launcher, command_lines, env=None, differing=OWN_VALUES):
    project.forget_notes()
    for node in [project.start(*launcher, *args, env=env) for args in command_lines]:
        node.finish()
    notes = project.notes("env")
    for note in notes:
        note["env"].pop("OARLOCK_CONTEXT", None)
        note["env"] |= dict.fromkeys(differing & note["env"].keys(), "set")
    return [(note["env"], note["argv"]) for note in notes]


def assert_alike(project, *command_lines, ranks, **options):
    project.write("report.py", REPORT)
    theirs, ours = (seen_under(project, launcher, command_lines, **options) for launcher in LAUNCHERS)
    assert len(ours) == ranks
    assert ours == theirs


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("args", "env", "ranks"),
    [
        (["report.py"], {}, 1),
        (
            ["--standalone", "--nproc_per_node", "3", "--max_restarts=2", "--role", "trainer", "report.py"],
            {},
            3,
        ),
        (
            ["--nproc-per=2", "--nnode", "1", "-m", "report", "--nproc-per-node", "9", "-m", "--", "a b"],
            {},
            2,
        ),
        (
            ["--nproc-per-node=2", "report.py", "--", "--gpu=${local_rank}", b"\xff"],
            {"OMP_NUM_THREADS": "2"},
            2,
        ),
        (["--no-python", "--nproc-per-node=2", "python", "report.py", "${local_rank}"], {}, 2),
        (
            ["report"],
            {"PET_NPROC_PER_NODE": "2", "PET_MODULE": "1", "PET_STANDALONE": "0", "PET_ROLE": "r"},
            2,
        ),
        (
            ["--nproc-per-node=2", "--virtual-local-rank", "report.py"],
            {"CUDA_VISIBLE_DEVICES": "2,GPU-a1"},
            2,
        ),
        (
            [
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=localhost:0",
                "--signals-to-handle=SIGUSR1",
                "report.py",
            ],
            {},
            1,
        ),
    ],
)
@pytest.mark.usually("args1-env1-3", "args3-env3-2", "args6-env6-2")
def test_one_node_gives_the_same_variables_and_arguments(project, args, env, ranks):
    assert_alike(project, args, env=env, ranks=ranks)


@pytest.mark.frameworks
def test_static_nodes_give_the_same_variables(project):
    with reserved_port() as port:
        common = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master-port={port}", "--rdzv-id=job7"]
        nodes = [
            [*common, f"--node_rank={node}", f"--nproc-per-node={3 - node}", "report.py"] for node in (1, 0)
        ]
        assert_alike(project, *nodes, ranks=5, differing={"TORCHELASTIC_ERROR_FILE"})


@pytest.mark.frameworks
def test_c10d_nodes_give_the_same_variables(project):
    with reserved_port() as port:
        node = [
            "--nnodes=2",
            "--nproc-per-node=2",
            "--rdzv_backend=c10d",
            f"--rdzv_endpoint=localhost:{port}",
        ]
        node += ["--rdzv-id=job7", "--rdzv-conf=join_timeout=100,read_timeout=60", "report.py"]
        assert_alike(
            project, node, node, ranks=4, differing={"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"}
        )


@pytest.mark.frameworks
def test_output_flags_give_the_same_lines_and_files(project):
    project.write(
        "talk.py",
        """
        import sys, probe
        print(f"apple,pie {probe.RANK}\\npear {probe.RANK}\\n", end="")
        print(f"warning {probe.RANK}\\n", end="", file=sys.stderr)
        """,
    )
    flags = ["--nproc-per-node=3", "-t", "0:1,2:1", "-r", "2", "--local-ranks-filter=0,1"]
    flags += [
        "--log_line_prefix_template=${role_name}/${rank}> ",
        "--duplicate-stdout-filters=apple,,pie,fig",
    ]
    results = []
    for index, launcher in enumerate(LAUNCHERS):
        run = project.run(*launcher, *flags, f"--log-dir=logs{index}", "talk.py")
        [node_dir] = (project.dir / f"logs{index}").iterdir()
        files = {str(file.relative_to(node_dir)): file.read_text() for file in node_dir.rglob("*.log")}
        results.append((sorted(run.out.splitlines()), files))
    assert results[1] == results[0]
    assert "default/0> pear 0" in results[1][0]


@pytest.mark.frameworks
def test_every_flag_of_torchrun_is_accepted_or_refused_by_name(project):
    listing = """
        import json
        from torch.distributed.run import get_args_parser
        print(json.dumps([
            (action.option_strings, action.nargs == 0, action.default, list(action.choices or []))
            for action in get_args_parser()._actions if action.option_strings
        ]))
    """
    project.write("flags.py", listing)
    project.write("empty.py", "").chmod(0o755)
    project.write("empty", "#!/bin/sh\n").chmod(0o755)
    values = {
        "--master-port": "0",
        "--log-dir": "logs",
        "--logs-specs": "default",
        "--local-addr": "localhost",
    }
    flags = json.loads(project.run("python", "flags.py").out)
    assert len(flags) > 30
    refused = set()
    for spellings, is_switch, default, choices in flags:
        value = values.get(spellings[0], choices[0] if choices else "5" if default is None else default or "")
        value = 0 if default == 0 else value
        script = {"-m": "empty", "--no-python": "./empty"}.get(spellings[0], "empty.py")
        for flag in spellings:
            run = project.start("oarlock", "launch", flag, *([] if is_switch else [value]), script)
            if run.process.wait() != 0:
                assert run.err.startswith(f"error: {spellings[0]} is not supported"), (flag, run.err)
                refused.add(spellings[0])
    assert refused == {"--numa-binding"}


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["missing.py"], {}, "cannot open the script missing.py: No such file"),
        (["-m", "missing.train"], {}, "there is no module named missing.train"),
        (["--no-python", "missing"], {}, "cannot run missing: no such program"),
        (["--nproc-per-node=0", "ok.py"], {}, "'0' for '--nproc-per-node"),
        (["--nproc-per-node", "-2", "ok.py"], {}, "give a number from 1 to 1024"),
        (["--nproc-per-node=100000", "ok.py"], {}, "give a number from 1 to 1024"),
        (["--nproc-per-node=gpu", "ok.py"], {"CUDA_VISIBLE_DEVICES": ""}, "found no GPU"),
        (["--nproc-per-node=3", "ok.py"], {"CUDA_VISIBLE_DEVICES": "2,3"}, "grants 2 GPUs for 3 ranks"),
        (["ok.py"], {"PET_NNODES": "3:2"}, "MIN:MAX with the smaller first"),
        (["--nnodes=2", "--node-rank=2", "ok.py"], {}, "--node-rank 2 is outside --nnodes 2"),
        (["--nnodes=2", "--standalone", "ok.py"], {}, "--standalone is one node"),
        (["--rdzv-backend=etcd", "ok.py"], {}, "--rdzv-backend etcd is not supported"),
        (["--logs-specs=custom", "ok.py"], {}, "--logs-specs custom is not supported"),
        (["--signals-to-handle=SIGKILL", "ok.py"], {}, "SIGKILL cannot be handled"),
        (["-m", "--no-python", "ok.py"], {}, "cannot be used together"),
        (["--nprocs=2", "ok.py"], {}, "unexpected argument '--nprocs'"),
        (["ok.py"], {"OARLOCK_SHOW_RANKS": "first"}, "OARLOCK_SHOW_RANKS=first"),
    ],
)
def test_a_wrong_call_gives_one_line_and_starts_nothing(project, args, env, message):
    project.write("ok.py", "open('ran', 'w')")
    [line] = project.launch(*args, env=env, status=2).err.splitlines()
    assert message in line
    assert not (project.dir / "ran").exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--master-port={}"],
        ["--nnodes=2", "--master-port={}"],
        ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:{}"],
    ],
)
def test_a_busy_port_gives_one_line(project, flags):
    project.write("ok.py", "")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        run = project.launch(*[flag.format(port) for flag in flags], "ok.py", status=2)
    [line] = run.err.splitlines()
    assert line.startswith(f"error: port {port} is in use")


def test_auto_is_one_rank_for_each_granted_gpu(project):
    project.write("report.py", REPORT)
    project.launch("--nproc-per-node=auto", "report.py", env={"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-b2,5"})
    seen = [(note["env"]["LOCAL_RANK"], note["env"]["CUDA_VISIBLE_DEVICES"]) for note in project.notes("env")]
    assert seen == [(str(rank), "GPU-a1,GPU-b2,5") for rank in range(3)]
    project.launch("--nproc-per-node=2", "--share-gpus", "report.py", env={"CUDA_VISIBLE_DEVICES": "0"})


def test_python_exec_names_the_interpreter(project):
    project.write("python.sh", '#!/bin/sh\necho "$@"\n').chmod(0o755)
    assert project.launch("-m", "pkg", "x", env={"PYTHON_EXEC": "./python.sh"}).out == "-u -m pkg x\n"


def test_ranks_read_the_launchers_standard_input(project):
    project.write("ask.py", "print(input()[::-1])")
    with project.write("answer", "abc\n").open() as answer:
        assert project.launch("ask.py", stdin=answer).out == "cba\n"
