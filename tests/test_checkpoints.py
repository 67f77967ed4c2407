"""`Checkpointer`: its calls, its files, and what becomes of them when things go wrong."""

import json
import os
import signal

import pytest
import torch
from harness import until
from safetensors import safe_open
from safetensors.torch import load_file

pytestmark = pytest.mark.frameworks

# `count` is a model whose one weight is the number of steps so far.
HEAD = """
import os, signal, sys, time, probe, torch, oarlock as ol
from oarlock.torch import *

count = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
count.weight.zero_()

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def train(checkpoints, steps, each=lambda step: None):
    restored = checkpoints.restore()
    probe.note("restored", step=restored and restored.step, weight=count.weight.item(), metadata=restored and restored.metadata)
    for step in range(int(count.weight) + 1, steps + 1):
        barrier()
        count.weight += 1
        checkpoints.step()
        each(step)
"""


@pytest.fixture
def script(project):
    def write(*lines):
        project.write("job.py", HEAD + "\n".join(lines))
        project.forget_notes()
        return "job.py"

    return write


def restored(project):
    return [note["step"] for note in project.notes("restored", rank=0)]


def saving(steps, options=""):
    return (
        f"c = Checkpointer(model=count, every=999, path='kept', {options})",
        f"train(c, {steps}, lambda step: step % 10 or c.save({{'at': step}}))",
    )


def kept(project):
    return sorted((project.dir / "kept").glob("checkpoint-0*"))


def steps_in(project):
    return [json.loads((each / "manifest.json").read_text())["step"] for each in kept(project)]


@pytest.mark.parametrize(
    "command", ["oarlock launch --nproc-per-node 2", "python", "torchrun --standalone --nproc-per-node 2"]
)
@pytest.mark.usually("oarlock launch --nproc-per-node 2")
def test_a_path_keeps_the_newest_across_runs_in_open_files(project, script, command):
    project.write("kept/checkpoint-notes/mine", "")
    project.run(*command.split(), script(*saving(45, "keep=2")))
    assert steps_in(project) == [30, 40]
    [part] = kept(project)[-1].glob("rank-00000.*.safetensors")
    with safe_open(part, "pt") as file:
        assert file.get_tensor("model/weight").item() == 40
    project.run(*command.split(), script(*saving(50, "keep=2")))
    assert project.notes("restored")[0].items() >= {"step": 40, "weight": 40, "metadata": {"at": 40}}.items()
    assert steps_in(project) == [40, 50]
    assert (project.dir / "kept/checkpoint-notes/mine").exists()


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "harm", "message"),
    [
        ("rank-00001*", flip, "does not match its checksum"),
        ("rank-00000*", lambda path: os.truncate(path, 100), "has 100 of its"),
        ("rank-00001*", os.remove, "is missing"),
        ("manifest.json", lambda path: os.truncate(path, 50), "manifest.json is damaged"),
        ("manifest.json", os.remove, "its writing was cut short"),
    ],
    ids=["flipped", "short", "missing", "manifest", "torn"],
)
@pytest.mark.usually("flipped", "torn")
def test_a_damaged_checkpoint_is_passed_over(project, script, pattern, harm, message):
    project.launch("--nproc-per-node=2", script(*saving(20)))
    harm(next(kept(project)[-1].glob(pattern)))
    assert message in project.launch("--nproc-per-node=2", script(*saving(50))).err
    assert restored(project) == [10]
    assert steps_in(project) == [30, 40, 50]


def test_with_none_readable_it_never_starts_from_zero(project, script):
    project.launch(script(*saving(20)))
    for each in kept(project):
        flip(next(each.glob("rank-*")))
    assert (
        "no checkpoint can be read" in project.launch("--max-restarts=3", script(*saving(50)), status=1).err
    )
    assert (len(project.attempts()), len(kept(project))) == (1, 2)
    forgetful = script("c = Checkpointer(model=count, path='kept'); c.save(); c.step()")
    assert "call restore() before" in project.launch(forgetful, status=1).err


def test_saves_that_come_faster_than_the_store_are_each_their_own_step_s(project, script):
    job = script(
        "ballast = torch.nn.Embedding(1000, 1000)",
        "c = Checkpointer(model=count, ballast=ballast, every=999, keep=99, path='kept')",
        "train(c, 60, lambda step: c.save())",
    )
    project.launch("--nproc-per-node=2", job)
    for step, each in enumerate(kept(project), 1):
        assert [load_file(part)["model/weight"].item() for part in each.glob("rank-*")] == [step] * 2
    assert step == 60


def test_a_kill_in_the_middle_of_a_save_goes_back_to_the_one_before(project, script):
    job = script(
        "class Trap(dict):",
        "    def state_dict(self): return (ol.context().attempt, probe.RANK, count.weight.item()) == (0, 1, 20) and die()",
        "    def load_state_dict(self, state): pass",
        *saving(30, "trap=Trap()"),
    )
    project.launch("--nproc-per-node=2", "--max-restarts=1", job)
    assert (restored(project), steps_in(project)) == ([None, 10], [10, 20, 30])
    assert project.attempts()[0]["steps_lost"] in (10, 11)


def test_a_checkpoint_that_does_not_fit_names_the_keys(project, script):
    project.launch(
        script("Checkpointer(path='kept', model=torch.nn.Sequential(torch.nn.Linear(2, 3))).save()")
    )
    other = "torch.nn.Sequential(torch.nn.Linear(2, 4, bias=False), torch.nn.PReLU())"
    err = project.launch(script(f"Checkpointer(path='kept', model={other}).restore()"), status=1).err
    assert (
        "it lacks 1.weight; the model has no 0.bias; 0.weight is float32 [3, 2] there and float32 [4, 2] here"
        in err
    )
    err = project.launch(script("Checkpointer(path='kept', net=count).restore()"), status=1).err
    assert "the checkpoint has no net; it has model" in err


def test_plain_objects_come_back_as_they_were_on_their_own_ranks(project, script):
    job = script(
        "import collections as c, numpy as np, pathlib",
        "def make(rank): return {1: (None, float('inf'), 2**70), '1': {rank}, ('a', 2): c.deque([b'x'], 3), 'a/b': np.float32(rank),",
        "    'a': {'b': np.arange(6).reshape(2, 3).T}, 'n': c.defaultdict(list, k=[pathlib.Path('p'), torch.half]), 'e': torch.ones(0, 2),",
        "    't': torch.arange(6).view(2, 3).t().bfloat16(), 'b': torch.tensor(True), 'text': 'é\\ud800\"'}",
        "state = make(probe.RANK) if sys.argv[1] == 'save' else {'stale': 1}",
        "checkpoints = Checkpointer(state=state, path='kept')",
        "checkpoints.save() if sys.argv[1] == 'save' else checkpoints.restore()",
        "assert repr(state) == repr(make(probe.RANK if ol.context().world_size == 2 else 0)), state",
        "probe.note('drawn', value=torch.rand(()).item())",
    )
    drawn = []
    for ranks, mode in (2, "save"), (2, "load"), (3, "load"):
        project.forget_notes()
        project.launch("--nproc-per-node", ranks, job, mode)
        drawn.append([note["value"] for note in project.notes("drawn")])
    assert drawn[0] == drawn[1]
    assert len({*drawn[0], *drawn[2]}) == 5


def test_replicated_state_is_divided_unless_the_ranks_differ(project, script):
    job = script(
        "model = prepare(torch.nn.Linear(1000, 1000))",
        "if sys.argv[1] != 'alike': model.weight.data += probe.RANK",
        "before, checkpoints = model.weight.clone(), Checkpointer(model=model, path=sys.argv[1])",
        "checkpoints.save(); model.weight.data.zero_(); checkpoints.restore()",
        "assert torch.equal(model.weight, before)",
    )
    for path, megabytes in ("alike", 2), ("unlike", 4):
        project.launch("--nproc-per-node=2", job, path)
        assert [each.stat().st_size // 10**6 for each in (project.dir / path).glob("*/rank-*")] == [
            megabytes
        ] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Checkpointer(epoch=3)", "epoch is a int, which has no state_dict"),
        ("a, b = Checkpointer(), Checkpointer()\nwhile True: a.step(); b.step()", "two Checkpointers step"),
        ("Checkpointer(every=0)", 'every must be "auto" or a whole number'),
        ("Checkpointer(state={'f': [print]}).save()", "state/f/0 is a builtin_function_or_method"),
        (
            "c = Checkpointer(loader=(l := Loader(range(9), 1)))\nfor _ in l: c.step()",
            "iterated inside `for epoch in",
        ),
    ],
)
def test_mistakes_are_named(project, script, line, message):
    assert message in project.run("python", script(line), status=1).err


LOOP = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(6).tolist())

loader, done = Loader(Stream(), 2) if sys.argv[1] == "stream" else Loader(range(6), 2, shuffle=True), []
checkpoints = Checkpointer(loader=loader, done=done, every=1)
checkpoints.restore()
for phase in "ab":
    for epoch in loader.epochs(2):
        for batch in loader:
            done.append([phase, epoch, batch.tolist(), torch.rand(()).item()])
            checkpoints.step()
            if len(done) > 2 * ol.context().attempt and len(sys.argv) > 2:
                die()
        done.append("end")
probe.note("done", done=done)
"""


@pytest.mark.parametrize("kind", ["map", "stream"])
def test_loops_go_on_where_they_were(project, script, kind):
    project.launch(script("seed(0)", LOOP), kind)
    [unbroken] = project.notes("done")
    project.launch("--max-restarts=20", script("seed(0)", LOOP), kind, "killed")
    assert project.notes("done")[0]["done"] == unbroken["done"]
    assert len(project.attempts()) > 5


def test_a_save_at_an_epoch_s_end_outlasts_a_break_but_not_an_exception(project, script):
    job = script(
        "loader = Loader(range(4), 2); checkpoints = Checkpointer(loader=loader, path='kept', every=99)",
        "checkpoints.restore()",
        "for epoch in loader.epochs(9):",
        "    for _ in loader: checkpoints.step()",
        "    probe.note('epoch', epoch=epoch); checkpoints.save()",
        "    assert not sys.argv[1:]",
        "    break",
    )
    for args in [], ["raise"], []:
        project.launch(job, *args, status=len(args))
    assert [note["epoch"] for note in project.notes("epoch")] == [0, 1, 1]


def test_a_job_that_has_stopped_early_does_not_train_on_after_a_restart(project, script):
    job = script(
        "loader = Loader(range(4), 2); checkpoints = Checkpointer(loader=loader, every=99)",
        "probe.note('restored', step=getattr(checkpoints.restore(), 'metadata', None))",
        "for epoch in __import__('tqdm').tqdm(loader.epochs(9)):",
        "    for _ in loader: checkpoints.step()",
        "    probe.note('epoch'); checkpoints.save({'a': 1}); checkpoints.save({'b': 2})",
        "    break",
        "probe.ATTEMPT or die()",
    )
    project.launch("--max-restarts=1", job)
    assert (len(project.notes("epoch")), restored(project)) == (1, [None, {"a": 1, "b": 2}])


def test_an_idle_optimizer_holds_no_save_up(project, script):
    job = script(
        "idle, used = (torch.optim.SGD(count.requires_grad_(True).parameters(), 1.0) for _ in range(2))",
        "checkpoints = Checkpointer(idle=idle, used=used, every=4, path='kept')",
        "for step in range(5): count(torch.ones(1)).backward(); used.step(); checkpoints.step()",
    )
    project.launch(job)
    assert steps_in(project) == [4]


def test_tensors_in_containers_are_restored_in_place_unless_they_are_a_model_s(project, script):
    job = script(
        "average, nested = torch.ones(1), [torch.nn.Parameter(torch.ones(1))]",
        "state = {'average': average, 'deep': {'nested': nested}, 'best': {'weight': torch.full((1, 1), 7.0)}}",
        "checkpoints = Checkpointer(model=count, state=state); checkpoints.save()",
        "parameter = nested[0]; average += 1; parameter.data += 1; state['best'] = dict(count.state_dict())",
        "checkpoints.restore()",
        "assert state['deep']['nested'] is nested and nested[0] is parameter",
        "print(average.item(), parameter.item(), state['best']['weight'].item(), count.weight.item())",
    )
    assert project.launch(job).out == "1.0 1.0 7.0 0.0\n"


def test_checkpointers_that_are_done_with_give_their_memory_back(project, script):
    job = script(
        "for fold in range(6):",
        "    c = Checkpointer(model=count, every=1); c.step(); c.step(); c.wait()",
        "print(os.popen(f'ls -l /proc/{os.getppid()}/fd').read().count('oarlock-snapshot'))",
    )
    # Each keeps a page for its accounts, and the last has up to three slots.
    assert int(project.launch(job).out) <= 6 + 3


def test_a_loop_s_own_accumulation_is_not_cut(project, script):
    job = script(
        "optimizer = torch.optim.SGD(count.requires_grad_(True).parameters(), 1.0)",
        "checkpoints = Checkpointer(model=count, optimizer=optimizer, every=4, path='kept')",
        "for step in range(1, 8):",
        "    count(torch.ones(1)).backward()",
        "    if step % 3 == 0: optimizer.step(); optimizer.zero_grad()",
        "    checkpoints.step()",
    )
    project.launch(job)
    assert steps_in(project) == [6]


@pytest.mark.parametrize(
    ("ending", "status"), [("c.wait()", 1), ("", 1), ("try: c.wait()\nexcept OSError: pass", 0)]
)
def test_a_failed_write_reaches_the_user_and_costs_no_older_checkpoint(root, project, script, ending, status):
    job = script(
        "state = {}; c = Checkpointer(state=state, path='kept', keep=1); c.save(); c.wait()",
        "state['large'] = torch.ones(1 << 20); c.save()",
        ending,
    )
    commands = f"mkdir kept; mount -t tmpfs -o size=1m none kept; oarlock launch {job}; s=$?; ls kept/*/manifest.json; exit $s"
    run = project.run("unshare", "--mount", "sh", "-c", commands, status=status)
    assert "could not be written" in run.err
    assert "No space left" in run.err
    assert run.out == "kept/checkpoint-00000001/manifest.json\n"


def test_too_little_memory_is_no_bus_error(project, script, small_cgroup):
    (
        small_cgroup.parent
        / ("memory.max" if (small_cgroup.parent / "memory.max").exists() else "memory.limit_in_bytes")
    ).write_text(str(1200 << 20))
    job = script(
        "large = torch.nn.Embedding(1 << 17, 1 << 10); c = Checkpointer(model=count, large=large, every=1, keep=1)",
        "train(c, 4, lambda step: step == 3 and not ol.context().attempt and die())",
    )
    commands = f"mount -t tmpfs -o size=64k none /dev/shm; echo $$ > {small_cgroup}; exec oarlock launch --max-restarts=1 {job}"
    assert "snapshots are kept on disk" in project.run("unshare", "--mount", "sh", "-ec", commands).err
    assert restored(project) == [None, 3]


FLOW = """
    import torch
    from oarlock.torch import Checkpointer, barrier

    @ol.task(gang=ol.Torch(nodes=2), cache=True)
    def train(steps: int) -> int:
        probe.ran("train")
        model = torch.nn.BatchNorm1d(3)
        checkpoints = Checkpointer(model=model)
        restored = checkpoints.restore()
        probe.note("restored", step=restored and restored.step)
        while model.num_batches_tracked < steps:
            barrier()
            model.num_batches_tracked += 1
            checkpoints.step()
        barrier()
        {}
        return int(model.num_batches_tracked)
"""


@pytest.mark.stores
def test_a_fixed_bug_costs_no_training_and_its_result_is_not_cached(project):
    project.flow(FLOW.format("1 / 0"))
    failed = project.result("train", "--steps=50", status=1)
    [checkpoint] = failed["jobs"][0]["checkpoints"]
    project.oarlock("get", "last", "out")
    model = torch.nn.BatchNorm1d(3)
    model.load_state_dict(load_file(project.dir / "out/model.safetensors"))
    assert model.num_batches_tracked == checkpoint["step"] > 0

    project.oarlock("resume", "last", "--fresh", status=1)
    step = project.show()["jobs"][0]["checkpoints"][0]["step"]
    project.flow(FLOW.format("pass"))
    project.oarlock("resume", "last")
    assert restored(project) == [None, None, step]
    # A job that had finished does not restore its own end.
    project.flow(FLOW.format("steps += 0"))
    project.oarlock("resume", "last")
    assert restored(project)[-1] is None
    project.flow(FLOW.format("pass"))
    project.ran()
    assert [project.result("train", "--steps=50")["jobs"][0]["cached"] for _ in range(2)] == [False, True]


@pytest.mark.stores
@pytest.mark.parametrize("how", ["cancel", signal.SIGINT])
def test_a_job_that_is_stopped_stores_its_newest_snapshot(project, script, how):
    job = script("train(Checkpointer(model=count), 10**9, lambda step: step == 100 and probe.note('far'))")
    run = project.start("oarlock", "launch", "--nproc-per-node=2", job)
    project.notes("far", 2)
    project.oarlock("cancel", "last") if how == "cancel" else run.process.send_signal(how)
    run.finish(143 if how == "cancel" else 130)
    [job] = project.show()["jobs"]
    assert job["checkpoints"][0]["step"] >= (
        job["attempts"][0]["training"]["last_step"] if how == "cancel" else 1
    )


def test_a_slow_store_holds_no_step_up(root, project, script):
    job = script(
        "c = Checkpointer(model=count, every=1, path='kept/x'); train(c, 300, lambda s: s == 1 and (probe.note('up'), probe.wait_for('go')))",
        "probe.note('done')",
    )
    mount = "truncate -s 64M disk; mkfs.ext4 -q disk; mkdir kept; mount -o loop disk kept"
    wait = "until grep -q {} $NOTES; do sleep 0.01; done"
    commands = (
        f"{mount}; oarlock launch {job} & {wait.format('up')}; fsfreeze -f kept; touch go;"
        f" timeout 60 sh -c '{wait.format('done')}' && echo trained; fsfreeze -u kept; wait $!; grep -h step kept/x/*/manifest.json"
    )
    out = project.run("unshare", "--mount", "sh", "-c", commands).out
    assert out.startswith("trained")
    assert out.endswith('"step": 300,\n')


def test_a_run_that_takes_a_path_over_keeps_the_earlier_one_from_committing(project, script):
    job = script(
        "c = Checkpointer(model=count, path='kept'); c.save(); c.wait()",
        "if sys.argv[1:]: probe.note('up'); probe.wait_for('go'); c.save(); c.wait()",
    )
    first = project.start("oarlock", "launch", job, "waits")
    project.notes("up", 1)
    project.launch(job)
    project.write("go", "")
    assert "another run or coordinator has taken" in first.finish(1).err
    until(lambda: len([*project.dir.glob("kept/*/rank-*")]) == 2, "its part to go")


def test_show_accounts_for_a_failure(project, script):
    job = script(
        "train(Checkpointer(model=count, every=10), 40, lambda step: (time.sleep(0.01), (step, probe.ATTEMPT) == (17, 0) and die()))"
    )
    project.launch("--max-restarts=1", job)
    [job] = project.show()["jobs"]
    assert [each["training"]["snapshots"] for each in job["attempts"]] == [1, 3]
    assert job["account"]["steps_lost"] == 7
    assert 0 < job["account"]["useful_share"] < 40 / 47
    assert min(job["account"]["recovery_seconds"], job["account"]["saving_seconds"]) > 0
    out = project.oarlock("show", "last").out
    assert "steps: 10 to 40, restored from memory; 3 snapshots" in out
    assert "cost: 7 steps lost" in out
