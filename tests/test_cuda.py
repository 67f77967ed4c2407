"""What only a real GPU shows. Ranks that share one use Gloo, so NCCL meets a single rank."""

import json

import pytest
from harness import until
from test_exact_resume import ends, train
from test_metrics import curves
from test_strategies import ONE_LOOP, moved, named

pytestmark = [pytest.mark.cuda, pytest.mark.frameworks]

# It keeps the GPU busy for about a second.
BUSY = "torch.cuda._sleep(2 * 10**9)"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "options", [{"accumulate": 2, "clip_norm": 0.05}, {"precision": "bf16", "tolerance": 0.02}], ids=named
)
def test_one_loop_reaches_the_cpu_s_weights(project, strategy, ranks, options):
    run = project.launch("--nproc-per-node", ranks, ONE_LOOP, json.dumps(options | {"strategy": strategy}))
    assert moved(run) > 0.005


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (3, {}),
        (2, {"precision": "fp16", "accumulate": 2, "workers": 2}),
        (1, {"strategy": "fsdp"}),
        (1, {"strategy": "deepspeed", "stage": 2}),
    ],
    ids=str,
)
def test_killed_it_ends_with_the_same_bits(project, ranks, options):
    train(project, ranks, options)
    unbroken = ends(project)
    train(project, ranks, options | {"every": 1, "kills": [(0, 6, -1), (ranks - 1, 12, -1), (0, 14, 0.002)]})
    assert ends(project) == unbroken
    assert [each["training"]["restored_from"] for each in project.attempts()] == [None, *["memory"] * 3]


def test_log_does_not_wait_for_the_gpu_and_nvml_is_read(project):
    project.write(
        "job.py",
        f"""
        import probe, torch, oarlock as ol
        value, ballast = torch.ones((), device="cuda"), torch.ones(1 << 30, device="cuda")
        value += 1
        ol.log(loss=value)
        {BUSY}
        for _ in range(3):
            value += 1
            ol.log(loss=value)
        probe.note("logged", is_ahead=not torch.cuda.current_stream().query())
        probe.wait_for("go")
        """,
    )
    run = project.start("oarlock", "launch", "job.py")
    assert project.notes("logged", 1)[0]["is_ahead"]

    def has_measured():
        found = {name: curve["values"] for (name, _), curve in curves(project, "--system").items()}
        return found.get("system/gpu_joules", [0])[-1] > 0 and found["system/gpu_memory_bytes"][-1] > 4 << 30

    until(has_measured, "the GPU's energy and memory", pause=0.3)
    project.write("go", "")
    run.finish()
    assert curves(project)["loss", 0]["values"] == [2, 3, 4, 5]


def test_tables_values_and_models_go_to_the_gpu_and_back(project):
    project.flow("""
        import torch
        from oarlock.torch import Loader, prepare, unwrap

        @ol.task(gang=ol.Torch(), resources=ol.Resources(gpu=1))
        def train():
            x = torch.randn(5000, 1000)
            table = ol.Table(ol.Table.write(ol.context().workdir / "t.arrow", x=x, index=torch.arange(5000)))
            torch.cuda._sleep(10**9)
            batches = list(Loader(table, 64, shuffle=True))
            assert all(rows.is_cuda and torch.equal(rows.cpu(), x[index.cpu()]) for rows, index in batches)
            net = torch.nn.Linear(1000, 2)
            model, optimizer = prepare(net, torch.optim.Adam(net.parameters()), strategy="fsdp")
            assert "cuda:nccl" in torch.distributed.get_backend_config()
            model(batches[0][0]).sum().backward()
            optimizer.step()
            ol.save_model(model, "net", x[:2])
            return unwrap(model), batches[0][0]

        @ol.workflow
        def main():
            model, rows = train()
            assert rows.is_cpu and model.weight.is_cpu
            return torch.equal(model(rows), ol.load_model("net")(rows))
    """)
    assert project.result("main")["result"] is True
    assert (
        json.loads(project.oarlock("models", "--json", "net:1").out)["signature"]["outputs"][0]["shape"][-1]
        == 2
    )
