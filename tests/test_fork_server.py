"""A script cannot tell that it was forked, and `show` says when it was not."""

import json
import os
import signal

import pytest
from harness import until

SURROUNDINGS = """
    import sys
    before = sorted({"numpy", "torch"} & sys.modules.keys())
    import __main__, atexit, gc, multiprocessing, os, random, resource, signal, threading, time, traceback, warnings
    import numpy, torch
    import probe

    def square(x):
        return x * x

    def later():
        threading.main_thread().join()
        probe.note("thread")

    if __name__ == "__main__":
        pools = {}
        for method in multiprocessing.get_all_start_methods():
            with multiprocessing.get_context(method).Pool(1) as pool:
                pools[method] = pool.map(square, [3])
        loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
        probe.note("seen", same=dict(
            before=before, argv=sys.argv, orig_argv=sys.orig_argv[1:], path=sys.path, flags=str(sys.flags),
            main=sorted(vars(__main__)), file=__file__, spec=__spec__ and __spec__.name, package=__package__,
            stack=[frame.name for frame in traceback.extract_stack()], sitecustomize="sitecustomize" in sys.modules,
            handlers={int(each): str(signal.getsignal(each)) for each in signal.valid_signals()},
            blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), leads_session=os.getsid(0) == os.getpid(),
            threads=[torch.get_num_threads(), threading.active_count(), threading.main_thread().native_id == os.getpid()],
            product=float((torch.ones(300, 300) @ torch.ones(300, 300)).sum()),
            blas=float((numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum()),
            process=[multiprocessing.current_process().name, multiprocessing.parent_process()], pools=pools,
            batches=[batch.tolist() for batch in loader], gc=[gc.isenabled(), gc.get_threshold()],
            streams=[(each.write_through, each.encoding, each.errors) for each in (sys.stdout, sys.stderr)],
            filters=list(map(str, warnings.filters)), hook=sys.excepthook is sys.__excepthook__,
            files=resource.getrlimit(resource.RLIMIT_NOFILE), pythonpath=os.environ.get("PYTHONPATH"),
        ), own=[random.random(), numpy.random.rand(), torch.rand(1).item(), multiprocessing.current_process().authkey.hex()])
        atexit.register(probe.note, "atexit")
        threading.Thread(target=later).start()
        unclosed = open(f"unclosed{probe.RANK}", "w")
        unclosed.write("flushed at exit")
"""


def starts(project):
    return [attempt["starts"][0] for attempt in project.attempts()]


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("args", "ranks"), [(["--nproc-per-node=2", "look.py", "--x"], 2), (["-m", "package.look"], 1)]
)
@pytest.mark.usually("args0-2")
def test_a_forked_script_sees_what_it_sees_under_torchrun(project, args, ranks):
    for name in "look.py", "package/look.py":
        project.write(name, SURROUNDINGS)
    project.run("torchrun", *args)
    theirs = project.notes("seen")
    project.forget_notes()
    (project.dir / "unclosed0").unlink()

    project.launch(*args)
    ours = project.notes("seen")
    assert [(start["mode"], start["preloaded"]) for start in starts(project)] == [
        ("forked", ["numpy", "torch"])
    ]
    assert [note["same"] for note in ours] == [note["same"] for note in theirs]
    assert len({value for note in ours for value in note["own"]}) == 4 * ranks
    assert len(project.notes("atexit")) == len(project.notes("thread")) == ranks
    assert (project.dir / "unclosed0").read_text() == "flushed at exit"


@pytest.mark.frameworks
def test_a_script_as_people_write_them_is_fully_preloaded(project):
    project.write("lib/__init__.py", "from .util import get_log\n")
    project.write(
        "lib/util.py",
        """
        import logging, os
        from pathlib import Path
        import numpy as np
        import probe
        ROOT = Path(__file__).resolve().parent
        RANK_AT_IMPORT = os.environ["RANK"]
        probe.note("imported")
        def get_log(name):
            return logging.getLogger(name)
        """,
    )
    project.write(
        "lib/model.py",
        """
        from torch import nn
        from lib import get_log
        log = get_log(__name__)
        from transformers import AutoModelForCausalLM, GPT2Config
        class Net(nn.Module):
            pass
        """,
    )
    project.write(
        "train.py",
        """
        import os, warnings
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        os.environ.setdefault("HF_HOME", "/nowhere")
        warnings.filterwarnings("ignore")
        from lib import model, util
        import probe

        def main():
            import lightning
            import huggingface_hub, torchmetrics
            from lightning.pytorch.utilities import rank_zero_only
            config = model.GPT2Config(n_layer=1, n_embd=8, n_head=1)
            weight = model.AutoModelForCausalLM.from_config(config).lm_head.weight
            ranks = [util.RANK_AT_IMPORT, rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
            probe.note("seen", ranks=ranks, home=huggingface_hub.constants.HF_HOME, weight=weight[0, 0].item())

        if __name__ == "__main__":
            main()
        """,
    )
    project.launch("--nproc-per-node=2", "train.py")
    [start] = starts(project)
    assert (start["mode"], start["reason"]) == ("forked", None)
    assert {"numpy", "torch", "transformers", "lightning"} <= set(start["preloaded"])
    first, second = project.notes("seen")
    assert (first["ranks"], second["ranks"], second["home"]) == (["0", 0, 0], ["1", 1, 1], "/nowhere")
    assert first["weight"] != second["weight"]
    assert [note["pid"] for note in project.notes("imported")] == [first["pid"], second["pid"]]


# Stands in for a library that Oarlock shares, and is quick to import. Each real import leaves a note.
FAKE_TIMM = """
    import json, os, sys, warnings
    SETTING = os.environ.get("SOME_SETTING")
    with open(os.environ["NOTES"], "a") as file:
        file.write(json.dumps(dict(event="loaded", rank=0, attempt=0, pid=os.getpid())) + "\\n")
    LOADED_BY = os.getpid()
"""
USE_IT = """
import os, timm, probe
probe.note("seen", setting=timm.SETTING, warm=timm.LOADED_BY != os.getpid())
"""


@pytest.mark.parametrize(
    ("prelude", "setting", "reason"),
    [
        ("import os; os.environ['SOME_SETTING'] = 'a'", "a", None),
        ("from helper import constant; constant()", "b", None),
        ("import helper, argparse; argparse.ArgumentParser().parse_args(); print('hello')", None, None),
        ("import sys; sys.path.insert(0, 'elsewhere')", None, None),
        ("import os; os.environ['SOME_SETTING'] = str(1)", "1", "train.py:1 sets SOME_SETTING to a value"),
        ("import os\nif os.getpid(): os.environ['SOME_SETTING'] = 'c'", "c", "train.py:2 sets SOME_SETTING"),
        ("import helper; helper.Setup().apply()", "d", "calls os.environ.update"),
        ('exec(\'import os; os.environ["SOME_SETTING"] = "e"\')', "e", "train.py:1 calls exec"),
        ("import os\ndef f(env): env['SOME_SETTING'] = 'g'\nf(os.environ)", "g", "passes os.environ on"),
        ("import contextlib\nwith contextlib.redirect_stdout(None): import timm", None, "redirect_stdout"),
        ("import setter", "f", "the program changed SOME_SETTING before it imported timm"),
        ("print('hello'); import setter", "f", "the program acts, and imports setter"),
        ("import sys; sys.path.insert(0, 'vendored')", "vendored", "changed where sys.path finds timm"),
        ("import logging; logging.basicConfig()", None, "train.py:1 calls logging.basicConfig"),
    ],
)
def test_what_a_script_does_before_an_import_takes_effect(project, prelude, setting, reason):
    project.library("timm", FAKE_TIMM)
    project.library("setter", "import os; os.environ['SOME_SETTING'] = 'f'")
    project.write("vendored/timm.py", "import os; SETTING, LOADED_BY = 'vendored', os.getpid()")
    project.write(
        "helper.py",
        """
        from os import environ as env
        def constant():
            env["SOME_SETTING"] = "b"
        class Setup:
            def apply(self):
                env.update(SOME_SETTING="d")
        """,
    )
    project.write("train.py", prelude + USE_IT)
    run = project.launch("--nproc-per-node=2", "train.py")
    assert [(note["setting"], note["warm"]) for note in project.notes("seen")] == [
        (setting, reason is None)
    ] * 2
    assert run.out.count("hello") == 2 * prelude.count("hello")
    [start] = starts(project)
    assert start["mode"] == ("fresh" if reason else "forked")
    assert (reason or "with timm preloaded") in project.run("oarlock", "show", "last").out


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("os.environ.get('RANK')", "importing timm reads RANK"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "a thread",
        ),
        ("file = open(__file__)", "timm.py open"),
        ("import probe", "would run the program's own module probe"),
    ],
)
def test_a_library_that_cannot_be_shared_is_imported_by_each_rank(project, body, reason):
    project.library("timm", FAKE_TIMM + f"    {body}\n")
    project.library("einops", "")
    project.write("train.py", "import einops" + USE_IT)
    project.launch("--nproc-per-node=2", "train.py")
    assert [note["warm"] for note in project.notes("seen")] == [False, False]
    [start] = starts(project)
    assert start["preloaded"] == ["einops"]
    assert reason in start["reason"]


def test_an_imports_effects_happen_where_the_script_imports(project):
    project.library(
        "timm",
        """
        import os, warnings
        print("importing")
        warnings.warn("old")
        os.environ["SET_BY_LIBRARY"] = "1"
        """,
    )
    project.write(
        "train.py",
        """
        import os, importlib.util, sys
        print(os.environ.get("SET_BY_LIBRARY"), bool(importlib.util.find_spec("timm")), "timm" in sys.modules)
        import timm
        print(os.environ.get("SET_BY_LIBRARY"), type(timm.__spec__.loader).__name__)
        """,
    )
    plain = project.run("python", "train.py")
    forked = project.launch("train.py")
    assert starts(project)[0]["preloaded"] == ["timm"]
    assert (forked.out, forked.err) == (plain.out, plain.err)
    assert "UserWarning: old" in forked.err


@pytest.mark.parametrize("flags", [[], ["--no-fork"]])
def test_the_users_modules_and_sitecustomize_win(project, flags):
    project.library("sitecustomize", "import builtins; builtins.CUSTOM = 'site'")
    project.write("selectors.py", "MINE = 'mine'")
    project.write("train.py", "import selectors, sitecustomize; print(selectors.MINE, CUSTOM)")
    assert project.launch(*flags, "train.py").out == "mine site\n"
    assert starts(project)[0]["reason"] == ("forking is turned off" if flags else None)


def kill_once_warm(project, prelude, loads):
    """Runs two ranks, and kills one when the library has been imported `loads` times in all."""
    project.write("train.py", prelude + USE_IT + "if probe.ATTEMPT == 0: probe.wait_for('never')\n")
    run = project.start("oarlock", "launch", "--nproc-per-node=2", "--max-restarts=1", "train.py")
    victim = project.notes("seen", 2)[1]
    warm = {note["pid"] for note in project.notes("loaded", loads)}
    os.kill(victim["pid"], signal.SIGKILL)
    run.finish()
    assert {note["pid"] for note in project.notes("loaded")} == warm
    return [note["setting"] for note in project.notes("seen")], [start["mode"] for start in starts(project)]


def test_a_restart_is_forked_though_the_first_start_could_not_be(project):
    project.library("timm", FAKE_TIMM)
    prelude = "import os, logging; logging.basicConfig(); os.environ['SOME_SETTING'] = str(6 * 7)"
    assert kill_once_warm(project, prelude, loads=3) == (["42"] * 4, ["fresh", "forked"])


def test_a_restart_is_warm_where_each_rank_imports_differently(project):
    project.library("timm", FAKE_TIMM)
    prelude = "import os; os.environ['SOME_SETTING'] = os.environ['RANK']"
    assert kill_once_warm(project, prelude, loads=4) == (["0", "1", "0", "1"], ["fresh", "standby"])


def test_a_restart_is_warm_for_a_library_that_oarlock_does_not_know(project):
    project.library("unknown", FAKE_TIMM.replace("SOME_SETTING", "RANK"))
    project.write("timm.py", "from unknown import *")
    assert kill_once_warm(project, "pass", loads=4) == (["0", "1", "0", "1"], ["forked", "forked"])


def test_a_restart_that_imports_under_other_conditions_gets_the_right_library(project):
    project.library("timm", FAKE_TIMM)
    project.write(
        "train.py",
        "import os, probe; os.environ['SOME_SETTING'] = str(probe.ATTEMPT)"
        + USE_IT
        + "exit(probe.ATTEMPT < 4)",
    )
    project.launch("--max-restarts=4", "train.py")
    assert [note["setting"] for note in project.notes("seen")] == ["0", "1", "2", "3", "4"]


def test_a_restart_wakes_a_fork_server_that_was_stopped(project):
    project.library("timm", FAKE_TIMM)
    project.write("train.py", USE_IT + "probe.wait_for('go'); exit(probe.ATTEMPT < 2)")
    run = project.start("oarlock", "launch", "--max-restarts=2", "train.py")
    project.notes("seen", 1)
    os.kill(project.notes("loaded")[0]["pid"], signal.SIGSTOP)
    project.write("go", "")
    run.finish()
    assert [note["warm"] for note in project.notes("seen")] == [True] * 3


def test_killing_the_fork_server_harms_neither_the_ranks_nor_the_restart(project):
    project.library("timm", FAKE_TIMM)
    project.write("train.py", USE_IT + "probe.wait_for('go'); exit(probe.ATTEMPT == 0)")
    run = project.start("oarlock", "launch", "--max-restarts=1", "train.py")
    project.notes("seen", 1)
    os.kill(project.notes("loaded")[0]["pid"], signal.SIGKILL)
    until(
        lambda: project.notes("loaded")[0]["pid"] not in [each.pid for each in project.processes()],
        "its death",
    )
    project.write("go", "")
    run.finish()
    assert [note["warm"] for note in project.notes("seen")] == [True, True]
    assert project.attempts()[0]["failure"]["kind"] == "exit"


@pytest.mark.frameworks
@pytest.mark.parametrize(("value", "mode"), [("'2'", "forked"), ("str(1 + 1)", "fresh")])
def test_pytorch_takes_the_thread_count_that_the_script_sets(project, value, mode):
    script = (
        f"import os; os.environ['OMP_NUM_THREADS'] = {value}; import torch; print(torch.get_num_threads())"
    )
    project.write("train.py", script)
    theirs = project.run("python", "train.py").out
    assert project.launch("--nproc-per-node=2", "train.py").out == theirs * 2
    assert starts(project)[0]["mode"] == mode


@pytest.mark.frameworks
def test_the_compiler_is_not_preloaded_for_a_script_that_configures_it(project):
    project.write(
        "train.py",
        """
        import json, os, sys, torch
        def main():
            os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
            torch.optim.SGD([torch.zeros(1)], lr=1)
            print(json.dumps(sys.modules["torch._inductor.config"].max_autotune))
        main()
        """,
    )
    assert json.loads(project.launch("train.py").out) is True
    assert starts(project)[0]["preloaded"] == ["torch"]


def test_a_restart_is_warm_for_a_library_that_imports_a_preloaded_one(project):
    project.library("einops", "import os; os.environ['UNKNOWN_CACHE'] = 'set'")
    project.library("unknown", FAKE_TIMM + "    import einops\n")
    project.write("timm.py", "from unknown import *\nimport einops")
    assert kill_once_warm(project, "pass", loads=4)[1] == ["forked", "forked"]


@pytest.mark.parametrize(
    ("prelude", "setting"),
    [
        ("import einops; einops.VALUE = 'patched'", "patched"),
        ("import einops; einops.configure('called')", "called"),
        ("import os, einops; os.chdir('sub')", "sub"),
        (
            "import os; name = 'run' + os.environ['TORCHELASTIC_RESTART_COUNT']; os.mkdir(name); os.environ['TIMM_A'] = name",
            "project",
        ),
    ],
)
def test_a_restart_does_not_repeat_an_import_whose_conditions_it_cannot_reproduce(project, prelude, setting):
    project.library("einops", "VALUE = None\ndef configure(value): globals()['VALUE'] = value")
    project.library(
        "timm", FAKE_TIMM + "    import einops; SETTING = einops.VALUE or os.path.basename(os.getcwd())\n"
    )
    project.write("sub/keep", "")
    project.write("train.py", prelude + USE_IT + "exit(probe.ATTEMPT == 0)")
    project.launch("--max-restarts=1", "train.py")
    assert [note["setting"] for note in project.notes("seen")] == [setting] * 2


def test_a_misfit_in_a_worker_restarts_the_gang_and_uses_no_retry(project):
    project.library("timm", FAKE_TIMM)
    project.library(
        "forker",
        """
        import os
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            os.environ["SOME_SETTING"] = "worker"
            import timm
            print(timm.SETTING)
            os._exit(0)
        """,
    )
    project.write("train.py", "import forker, timm")
    run = project.launch("train.py")
    assert run.out == "worker\n"
    assert "rank 0 starts over without preloading, because the program changed SOME_SETTING" in run.err
    assert [attempt["failure"] for attempt in project.attempts()] == [None, None]
