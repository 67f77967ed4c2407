"""Tasks in the cells of a real Jupyter kernel."""

import textwrap

import pytest
from harness import PATIENCE, is_gone
from jupyter_client.manager import KernelManager

pytestmark = [pytest.mark.frameworks, pytest.mark.stores]


class Notebook:
    def __init__(self, project):
        self.kernel = KernelManager(
            transport="ipc", ip=str(project.tmp / "kernel"), connection_file=str(project.base / "kernel.json")
        )
        self.kernel.start_kernel(
            cwd=project.dir, env=project.env | {"IPYTHONDIR": str(project.base / "ipython")}
        )
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def cell(self, source, on_output=lambda text: None):
        """Its output, and the name and message of its error."""
        output = []

        def hear(message):
            if message["msg_type"] == "stream":
                output.append(message["content"]["text"])
                on_output(output[-1])

        reply = self.client.execute_interactive(textwrap.dedent(source), output_hook=hear, timeout=PATIENCE)[
            "content"
        ]
        return "".join(output), f"{reply.get('ename', '')} {reply.get('evalue', '')}".strip()


@pytest.fixture
def notebook(project):
    notebook = Notebook(project)
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel()


def test_a_gang_runs_the_cells_as_they_are_now(project, notebook):
    notebook.cell(
        "import oarlock as ol, torch, torch.distributed as dist, threading\ntorch.randn(500, 500) @ torch.randn(500, 500)"
    )
    net = "class Net(torch.nn.Module):\n    def forward(self, x):\n        return activate(x) * {}\nactivate = lambda x: x + 1"
    notebook.cell(net.format(2))
    notebook.cell(
        """
        @ol.task(gang=ol.Torch(nodes=2), cache=True)
        def train(net: torch.nn.Module) -> tuple[float, torch.nn.Module]:
            dist.init_process_group("gloo")
            dist.all_reduce(total := net(torch.ones(1)))
            print("training")
            return total.item(), net
        """
    )
    call = "total, net = train(Net())\nprint(total, type(net) is Net)"
    assert notebook.cell(call)[0].endswith("training\n8.0 True\n")
    assert sorted(notebook.cell(call)[0].splitlines()) == ["8.0 True", "oarlock: train is cached"]
    notebook.cell(net.format(3))
    assert notebook.cell(call)[0].endswith("training\n12.0 True\n")
    assert project.show()["jobs"][0]["miss"] == ["function Net.forward changed"]
    _, error = notebook.cell(
        "lock = threading.Lock()\nactivate = lambda x: lock\nol.task(lambda: activate(1))()"
    )
    assert "the variable lock (a lock), which <lambda> uses, cannot be sent" in error
    assert len(project.runs()) == 3


@pytest.mark.parametrize("call", ["wait()", "wait.submit().result()", "ol.workflow(lambda: wait())()"])
def test_output_is_live_and_an_interrupt_cancels(project, notebook, call):
    notebook.cell(
        """
        import oarlock as ol, probe
        @ol.task(gang=ol.Torch(procs_per_node=2))
        def wait():
            probe.note("up")
            probe.wait_for_notes("up", 2)
            print("waiting")
            probe.wait_for("never")
        """
    )
    _, error = notebook.cell(call, lambda text: "waiting" in text and notebook.kernel.interrupt_kernel())
    assert error == "KeyboardInterrupt"
    assert [is_gone(note["pid"]) for note in project.notes("up")] == [True, True]
    assert project.show()["status"] == "cancelled"
    assert notebook.cell("print(ol.task(lambda: 7)())") == ("7\n", "")
