"""Named, versioned models."""

import json

import pytest

pytestmark = pytest.mark.frameworks

NET = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, fill=0.0):
            super().__init__()
            self.inner, self.norm, self.outer = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
            self.outer.weight, self.calls = self.inner.weight, 0
            self.register_buffer("large", torch.zeros(1 << 20))
            self.register_buffer("twin", torch.zeros(1 << 20))
            for each in self.parameters():
                nn.init.constant_(each, fill)

        def forward(self, image):
            self.calls += 1
            return self.outer(image + self.norm(self.inner(image)).relu())
"""


def models(project, *args):
    return json.loads(project.oarlock("models", "--json", *args).out)


def edges(model):
    names = [layer["name"] for layer in model["graph"]["layers"]]
    return {(names[source], names[target]) for source, target in model["graph"]["edges"]}


@pytest.mark.stores
def test_a_gang_saves_one_version_that_outlasts_its_run(project):
    from safetensors.numpy import load_file

    project.write("net.py", NET)
    project.flow("""
        import torch, net
        from oarlock.torch import prepare

        @ol.task(gang=ol.Torch(procs_per_node=2), retries=1)
        def train(fill: float):
            me, model = ol.context(), prepare(net.Net(fill))
            state = torch.get_rng_state()
            saved = ol.save_model(model, "net", torch.ones(2, 4), ["best"], {"loss": torch.tensor(0.5)})
            assert not model.module.calls
            assert model.training and torch.equal(state, torch.get_rng_state()) and not model.module.norm.num_batches_tracked
            probe.note("saved", id=saved)
            probe.wait_for_notes("saved", 2)
            assert me.attempt
            return {"model": model.module}

        @ol.task
        def own(fill: int):
            probe.note("ready")
            probe.wait_for_notes("ready", 2)
            return ol.save_model(net.Net(fill), "net")

        @ol.workflow
        def both():
            return sorted(own.options(resources=ol.Resources(cpu=0.1)).map([7, 8]))
    """)
    run = project.result("train", "--fill=3")
    assert [note["id"] for note in project.notes("saved")] == ["net:1"] * 4
    assert project.result("both")["result"] == ["net:2", "net:3"]
    returned = project.show(run["run"])["models"][0]
    assert (
        "Net(image: float32[2, 4]) -> float32[2, 4], with 32 parameters"
        in project.oarlock("show", run["run"]).out
    )

    project.oarlock("gc", "--older-than=0s", "--cache")
    assert project.runs() == []
    project.store.move_to_another_machine()
    model = models(project, "net:best")
    assert (model["version"], model["parameters"], model["metadata"]) == (1, 32, {"loss": 0.5})
    assert model["signature"]["inputs"] == [{"name": "image", "dtype": "float32", "shape": [2, 4]}]
    assert edges(model) == {
        ("image", "inner"),
        ("inner", "norm"),
        ("norm", "add"),
        ("image", "add"),
        ("add", "outer"),
    }
    assert returned == {"path": "model"} | {field: model[field] for field in returned.keys() - {"path"}}
    lineage = model["lineage"]
    assert (lineage["job"], lineage["task"], lineage["inputs"]) == (
        run["jobs"][0]["id"],
        "train",
        {"fill": 3},
    )
    assert project.oarlock("models").out.count("\nnet:") == 3

    project.oarlock("models", "net:1", "--get=out")
    assert (project.dir / "out/code/net.py").read_text() == (project.dir / "net.py").read_text()
    assert (project.dir / "out/code/flow.py").read_text() == (project.dir / "flow.py").read_text()
    assert load_file(project.dir / "out/model.safetensors")["outer.weight"].tolist() == [[3] * 4] * 4
    assert sum(project.store.sizes("blobs").values()) < 3.1 * model["weights"]["size"]

    project.oarlock("models", "net:3", "--rm")
    project.write(
        "use.py",
        """
        import oarlock as ol, net, safetensors.torch
        model = ol.load_model("net:1")
        model.large += 1
        assert type(model) is net.Net and model.outer.weight is model.inner.weight and not model.twin.any()
        assert model.inner.weight.mean() == 3 and ol.load_model("net").inner.bias[0] in (7, 8)
        net.Net().load_state_dict(safetensors.torch.load_file("out/model.safetensors"))
        print(ol.save_model(model, "net"))
        for wrong in (
            lambda: ol.load_model("net:3"), lambda: ol.load_model("../runs"), lambda: ol.save_model("net", model),
            lambda: ol.save_model(model, "a/b"), lambda: ol.save_model(model, "net", tags=["7"]),
            lambda: ol.save_model(model, "net", metadata={"a": object()}), lambda: ol.save_model(model, "net", model.large),
        ):
            try:
                wrong()
            except (ol.OarlockError, TypeError, ValueError) as error:
                print(error)
        """,
    )
    said = project.launch("use.py").out.splitlines()
    parts = (
        "net:4",
        "no model net:3",
        "model's name",
        "not a str",
        "model's name",
        "a tag",
        "metadata",
        "example_input",
    )
    assert [part in line for part, line in zip(parts, said, strict=True)] == [True] * len(parts)
    lineage = models(project, "net:latest")["lineage"]
    assert (lineage["run"], lineage["models"]) == (project.show()["run"], ["net:1", "net:2"])
    assert {"use.py", "net.py"} <= lineage["code"].keys()

    project.store.write("models/net/1", b"{")
    assert "models/net/1 is damaged" in project.oarlock("gc", status=2).err
    project.oarlock("models", "net", "--rm")
    project.oarlock("gc", "--older-than=0s")
    assert (models(project), project.store.sizes("blobs")) == ([], {})


def test_the_cache_follows_models_that_are_loaded_and_saved(project):
    project.write("net.py", NET)
    project.flow("""
        import net

        @ol.task(cache=True)
        def train(fill: int):
            probe.ran("train")
            ol.save_model(net.Net(fill), "net")

        @ol.task(cache=True)
        def judge():
            probe.ran("judge")
            try:
                return ol.load_model("net").inner.bias[0].item()
            except ol.OarlockError:
                return None

        @ol.workflow
        def main():
            found = [judge()]
            for fill in 1, 1, 2, 1:
                train(fill)
                found.append(judge())
            os.system("oarlock models net --rm")
            return [*found, train(1), judge()]
    """)
    run = project.result("main")
    assert run["result"] == [None, 1, 1, 2, 1, None, 1]
    assert [job["cached"] for job in run["jobs"] if job["task"] == "train"] == [
        False,
        True,
        False,
        True,
        False,
    ]
    assert [job["cached"] for job in run["jobs"] if job["task"] == "judge"] == [
        False,
        False,
        True,
        False,
        False,
        True,
    ]
    assert run["jobs"][6]["miss"] == ["model net changed, and is now net:2"]
    assert run["jobs"][9]["miss"] == ["model net:1, which it saved, was removed"]


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.usually("keras")
def test_keras_models_are_saved_loaded_and_described(project, library):
    project.flow(f"""
        import numpy, {library} as keras

        @keras.utils.register_keras_serializable()
        class Scaled(keras.layers.Add):
            scale = 1.0

            def call(self, inputs):
                return super().call(inputs) * self.scale

        @ol.task
        def train():
            image = keras.Input((4,), name="image")
            hidden = keras.layers.Dense(4, name="hidden")(image)
            model = keras.Model(image, Scaled(name="add")([image, hidden]))
            model.layers[-1].scale = 5.0
            batch = numpy.ones((1, 4), "float32")
            ol.log(loss=model(batch)[0, 0] * 0 + 1)
            again = ol.load_model(ol.save_model(model, "net"))
            assert numpy.array_equal(again(batch), model(batch))
            return again
    """)
    project.result("train")
    model, run = models(project, "net:1"), project.show()
    assert (model["framework"], model["parameters"]) == ("keras", 20)
    assert model["signature"]["outputs"] == [{"name": "", "dtype": "float32", "shape": [None, 4]}]
    assert (
        edges(model) == edges(run["models"][0]) == {("image", "hidden"), ("image", "add"), ("hidden", "add")}
    )
    assert run["jobs"][0]["metrics"]["loss"]["value"] == 1


def test_resumes_repeats_and_cache_hits_leave_the_right_version_newest(project):
    project.write("net.py", NET)
    project.flow("""
        import net

        def fill(name):
            return int(ol.load_model(name).inner.bias[0].item())

        @ol.task(cache=True)
        def train(best: int):
            for each, tags in (best, ["best"]), (0, []), (best, ["best"]), (0, []):
                ol.save_model(net.Net(each), "net", tags=tags)

        @ol.task
        def tune(by: int):
            probe.ran("tune")
            ol.save_model(net.Net(fill("net") + by), "net")

        @ol.workflow
        def main():
            train(1), train(2), train(1), tune(10), tune(100)
            assert os.path.exists("mended")
            return [fill("net"), fill("net:best")]
    """)
    project.result("main", status=1)
    assert (project.ran(), len(models(project))) == (["tune", "tune"], 12)
    project.write("mended", "")
    assert json.loads(project.oarlock("resume", "last", "--json").out)["result"] == [110, 1]
    assert project.ran() == []
