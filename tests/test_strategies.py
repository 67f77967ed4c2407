"""`prepare`, the helpers and `distribute`, on the real libraries."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks

ONE_LOOP = Path(__file__).parent / "scripts/one_loop.py"
STRATEGIES = [
    {"strategy": "ddp"},
    {"strategy": "fsdp"},
    {"strategy": "horovod"},
    *({"strategy": "deepspeed", "stage": stage} for stage in range(4)),
]
FOUR = ["ddp", "fsdp", "deepspeed", "horovod"]


def named(options):
    return "-".join(map(str, options.values())) or "plain"


def train(project, ranks, options, **how):
    return project.launch("--nproc-per-node", ranks, ONE_LOOP, json.dumps(options), **how)


def moved(run):
    return float(run.out.split("moved")[-1].split()[0])


@pytest.mark.parametrize("strategy", STRATEGIES, ids=named)
def test_one_loop_reaches_a_plain_process_s_weights(project, strategy):
    assert moved(train(project, 3, strategy | {"accumulate": 3, "clip_norm": 0.05})) > 0.005


@pytest.mark.parametrize("strategy", [*STRATEGIES[:3], STRATEGIES[-1]], ids=named)
@pytest.mark.usually("ddp")
def test_so_does_one_that_neither_accumulates_nor_clips(project, strategy):
    assert moved(train(project, 2, strategy)) > 0.005


@pytest.mark.parametrize("strategy", FOUR)
@pytest.mark.usually("fsdp")
def test_without_a_launcher(project, strategy):
    assert moved(project.run("python", ONE_LOOP, json.dumps({"strategy": strategy, "accumulate": 2}))) > 0.1


@pytest.mark.parametrize(
    "options",
    [
        *({"strategy": strategy, "precision": "bf16", "tolerance": 0.02} for strategy in FOUR),
        *(
            {"strategy": each, "precision": "fp16", "accumulate": 2, "tolerance": 0.005}
            for each in ("ddp", "fsdp", "horovod")
        ),
        {"strategy": "horovod", "compression": "fp16", "tolerance": 0.005},
        {"strategy": "horovod", "gradient_predivide_factor": 4.0},
        {"strategy": "deepspeed", "config": {"zero_optimization": {"stage": 1}, "train_batch_size": "auto"}},
    ],
    ids=named,
)
@pytest.mark.usually(
    "ddp-fp16-2-0.005",
    "fsdp-bf16-0.02",
    "horovod-fp16-0.005",
    "deepspeed-{'zero_optimization': {'stage': 1}, 'train_batch_size': 'auto'}",
)
def test_options(project, options):
    assert moved(train(project, 2, options)) > 0.1


def test_adasum_adds_orthogonal_changes_and_averages_parallel_ones(project):
    project.write(
        "job.py",
        """
        import probe, torch
        from oarlock.torch import prepare
        model = torch.nn.Linear(2, 1)
        for each in model.parameters():
            torch.nn.init.zeros_(each)
        model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 1.0), strategy="horovod", op="adasum")
        model(torch.eye(2)[probe.RANK]).backward()
        optimizer.step()
        probe.note("weights", values=[*model.weight[0].tolist(), model.bias.item()])
    """,
    )
    project.launch("--nproc-per-node", 2, "job.py")
    assert [note["values"] for note in project.notes("weights")] == [[-1, -1, -1]] * 2


@pytest.mark.parametrize(
    ("strategy", "remedy"), [("horovod", "oarlock.build_horovod"), ("deepspeed", "pip install")]
)
def test_a_missing_library_says_how_to_get_it(project, strategy, remedy):
    project.library(strategy, "raise ImportError('not here')")
    assert remedy in train(project, 2, {"strategy": strategy}, status=1).err


def test_an_unchanged_horovod_script_restarts(project):
    project.write(
        "job.py",
        """
        import probe, torch, horovod.torch as hvd
        hvd.init()
        total = hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item()
        assert probe.ATTEMPT or hvd.rank() != 1
        hvd.barrier()
        probe.note("sum", total=total, size=hvd.size())
    """,
    )
    project.launch("--horovod", "--nproc-per-node", 3, "--max-restarts", 1, "job.py")
    assert [(note["total"], note["size"]) for note in project.notes("sum", attempt=1)] == [(6, 3)] * 3
    assert project.attempts()[0]["failure"]["rank"] == 1


@pytest.mark.parametrize(
    ("strategy", "mistake"),
    [
        ("ddp", "bypass"),
        ("ddp", "unfreeze"),
        ("ddp", "no step"),
        ("ddp", "own seeds"),
        ("horovod", "unfreeze"),
        ("fsdp", "no step"),
        ("deepspeed", "unfreeze"),
        ("deepspeed", "no step"),
    ],
)
@pytest.mark.usually("ddp-bypass", "ddp-own seeds", "fsdp-no step", "horovod-unfreeze")
def test_loops_that_would_go_wrong_silently_are_stopped(project, strategy, mistake):
    script = Path(__file__).parent / "scripts/mistakes.py"
    project.launch("--nproc-per-node", 2, script, strategy, mistake, env={"PYTHONPATH": str(project.dir)})
    of_state = {"fsdp": ["save", "save state", "load"], "deepspeed": ["save state", "load"]}.get(strategy, [])
    assert [note["cases"] for note in project.notes("refused")] == [[*of_state, mistake]] * 2


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_sharded_ranks_that_take_different_branches_are_stopped(project, strategy):
    project.write(
        "job.py",
        """
        import sys, probe, torch
        from oarlock.torch import device, prepare, unwrap

        class Heads(torch.nn.Sequential):
            def forward(self, head):
                return self[head](torch.ones(2, device=device())).sum()

        model = Heads(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1), strategy=sys.argv[1])
        for head in 0, 1, probe.RANK, 1 - probe.RANK:
            optimizer.zero_grad()
            model(head).backward()
            optimizer.step()
        unwrap(model)
    """,
    )
    assert (
        "used different parameters" in project.launch("--nproc-per-node", 2, "job.py", strategy, status=1).err
    )


@pytest.mark.parametrize("strategy", STRATEGIES[2:], ids=named)
@pytest.mark.usually("deepspeed-2", "horovod")
def test_unused_weights_stay_and_edits_last(project, strategy):
    project.write(
        "job.py",
        """
        import copy, json, sys, torch
        from oarlock.torch import prepare, seed, unwrap

        class Heads(torch.nn.Sequential):
            def forward(self, head):
                return self[0](self[head](torch.ones(3))).sum()

        def train(model, optimizer, edits):
            for head in 1, 2, 2, 1:
                optimizer.zero_grad()
                model(head).backward()
                optimizer.step()
                with torch.no_grad():
                    [each.mul_(0.5) for each in model.parameters() if edits]
            return unwrap(model).state_dict()

        def build():
            seed(0)
            model = Heads(*(torch.nn.Linear(3, 3) for _ in range(4)))
            return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)

        prepared, plain = prepare(*build(), **json.loads(sys.argv[1])), build()
        for edits in False, True:
            torch.testing.assert_close(train(*prepared, edits), train(*plain, edits))
            print("alike")
    """,
    )
    refuses = strategy.get("stage") == 3
    run = project.launch("--nproc-per-node", 2, "job.py", json.dumps(strategy), status=int(refuses))
    assert run.out.count("alike") == (2 if refuses else 4)
    assert ("edited in place" in run.err) == refuses


def test_mixed_precision_does_not_show(project):
    project.write(
        "job.py",
        """
        import copy, pickle, torch
        from oarlock.torch import device, prepare
        model, x = torch.nn.Linear(1, 1), torch.full((1,), 2.0, device=device())
        model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 1.0), precision="fp16", accumulate=2)
        copies, before = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(x).item()
        other = torch.ones(1, device=device(), requires_grad=True)
        for factor in 1, 1, 2**-30, 2**-30:
            optimizer.zero_grad()
            (factor * (model(x) + other)).backward()
            optimizer.step()
        # The first step overflowed and was skipped. The second would have underflowed, unscaled.
        assert (optimizer.updates, model.weight.grad.item(), other.grad.item()) == (1, 2**-29, 2)
        model.bias.data += 1
        assert [each(x).item() for each in copies] == [before] * 2
        print("checked")
    """,
    )
    assert "checked" in project.run("python", "job.py").out


def test_helpers(project):
    project.write(
        "job.py",
        """
        import os, probe, torch
        from oarlock.torch import *
        with main_first():
            was_there = os.path.exists("data")
            open("data", "w").close()
        assert was_there == (probe.RANK > 0)
        assert all_gather({"rank": probe.RANK}) == [{"rank": rank} for rank in range(3)]
        assert all_reduce([0, 0.5, 2**40][probe.RANK]) == 2**40 + 0.5
        assert all_reduce(own := torch.tensor([probe.RANK]), "mean").tolist() == [1.0] and own.item() == probe.RANK
        model = prepare(torch.nn.Linear(2, 2))
        assert list(model.state_dict()) == ["weight", "bias"]
        assert (unwrap(model, main_only=True) is None) == (probe.RANK > 0)
        barrier()
        probe.note("done")
    """,
    )
    project.launch("--nproc-per-node", 3, "job.py")
    assert len(project.notes("done")) == 3


@pytest.mark.parametrize("strategy", FOUR)
@pytest.mark.usually("ddp", "fsdp")
def test_distribute_returns_the_trained_model(project, strategy):
    project.flow("""
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        from oarlock.torch import distribute

        def train_step(model, loader, criterion, optimizer, device, args):
            for x, y in loader:
                optimizer.zero_grad()
                criterion(model(x), y).backward()
                optimizer.step()

        def eval_step(model, loader, criterion, device, args):
            return ol.context().rank * args

        @ol.workflow
        def main(strategy: str) -> float:
            x = torch.linspace(-1, 1, 64)[:, None]
            loader, model = DataLoader(TensorDataset(x, 3 * x), 4, shuffle=True), torch.nn.Linear(1, 1)
            job = distribute(
                model, loader, torch.nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.3), train_step,
                eval_loader=loader, eval_step=eval_step, epochs=8, args=5, strategy=strategy, gang=ol.Torch(nodes=2),
            )
            return job.result().weight.item()
    """)
    assert project.result("main", "--strategy", strategy)["result"] == pytest.approx(3, abs=0.01)
    assert "epoch 7: mean evaluation loss 2.5" in project.oarlock("logs", "last").out
    shown = project.oarlock("show", "last-distribute").out
    assert "model    Linear(input: float32[4, 1]) -> float32[4, 1], with 2 parameters" in shown


def test_fsdp_refuses_an_old_pytorch(monkeypatch):
    import torch
    from oarlock.torch import prepare

    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0"))
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.9 or newer"):
        prepare(torch.nn.Linear(1, 1), strategy="fsdp")
