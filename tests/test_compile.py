"""`oarlock compile`: graphs, pipelines for the kfp SDK, and resources for Kubeflow's operators."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from harness import BIN, until

TASKS = """
    class Split(typing.NamedTuple):
        train: list[int]
        test: list[int]

    @dataclasses.dataclass
    class Job:
        rows: list[int]

    @ol.task
    def split(data: ol.File) -> Split:
        return Split(*([int(word) for word in line.split()] for line in data.open()))

    @ol.task(gang=ol.Torch(2, 1), resources=ol.Resources(cpu="10m", memory="1Gi"), env={"TOKEN": "hunter2"})
    def total(job: Job) -> dict:
        return {"sum": sum(job.rows) * ol.context().world_size}

    @ol.task(name='say "<it>"')
    def say(*words: object) -> str:
        probe.note("said", words=words)
        return open("word.txt").read()
"""
FLOW = f"""{TASKS}
    @ol.workflow
    def main(data: ol.File):
        parts = split(data)
        train, _ = parts
        first, second = total.submit(Job(train)), total.submit(Job(parts.test))
        say(first.result()["sum"], second)
        return say.map(["last"])
"""


def graph(project, *words):
    run = project.oarlock("compile", "flow.py", "main", "--to", "graph", *words)
    return yaml.safe_load(run.out), run.err


def test_a_graph_follows_unpacking_fields_and_items(project):
    project.flow(FLOW)
    found, _ = graph(project, "--data=flow.py")
    say = 'say "<it>"'
    assert [(job["name"], job.get("after")) for job in found["jobs"]] == [
        *((name, None) for name in ("split", "total", "total #2", say)),
        (f"{say} #2", [say]),
    ]
    assert [(edge["from"], edge.get("part"), edge["to"], edge["input"]) for edge in found["edges"]] == [
        ("split", "[0]", "total", "job"),
        ("split", ".test", "total #2", "job"),
        ("total", "['sum']", say, "words"),
        ("total #2", None, say, "words"),
    ]
    assert (found["complete"], found["result"]) == (True, [{"from": f"{say} #2"}])
    assert 'job3["say #34;#60;it#62;#34;"]' in found["mermaid"]
    assert project.oarlock("compile", "--to=mermaid", "flow.py", "--data=flow.py").out == found["mermaid"]
    assert not (project.dir / ".oarlock").exists()


@pytest.mark.parametrize(
    "line",
    [
        "if word: say()",
        "say(word + 1)",
        "say(f'{word}')",
        "say(word.upper())",
        "say.map(word)",
        "if word is None: say()",
        "if [word][0].a is not None: say()",
        "if say() is None: say()",
        "if isinstance(word, str): say()",
        "if all(each is None for each in [word]): say()",
        "if hasattr(word, 'a'): say()",
        "if type(word) is dict: say()",
        "if {'a': word}.get('a') is None: say()",
        "match word:\n        case None: say()",
        "with __import__('contextlib').suppress(ol.TaskFailed): say()",
        "say(''.join([word]))",
        "say({'a': 1}[word])",
        "if say.submit().wait() == 'failed': say()",
        "try: say()\n    except ol.TaskFailed: pass",
        "try: len(word)\n    except BaseException: pass",
    ],
)
def test_a_use_of_a_result_s_value_is_named_by_its_line(project, line):
    say = "@ol.task\ndef say(*words): ...\n"
    project.flow(f"{say}@ol.workflow\ndef main():\n    word = say()\n    {line}\n")
    found, errors = graph(project)
    assert not found["complete"]
    assert f"flow.py, line 7: {line.splitlines()[0]}" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("main --data=flow.py", "--to"),
        ("main --data=flow.py --to=pytorchjob", "name a task"),
        ("main --to=graph", "data"),
        ("split --data=flow.py --to=tfjob --on=local", "backend is kubernetes"),
        ("main --data=flow.py --to=kfp --on=local", "backend is kubernetes"),
    ],
)
def test_a_wrong_call_is_refused(project, words, message):
    project.flow(FLOW)
    assert message in project.oarlock("compile", "flow.py", *words.split(), status=2).err


LOCALLY = """
    import sys, kfp.components, kfp.local
    kfp.local.init(kfp.local.SubprocessRunner(use_venv=False), pipeline_root=sys.argv[2])
    kfp.components.load_component_from_file(sys.argv[1])()
"""


@pytest.mark.kubernetes
@pytest.mark.parametrize("branches", [False, True])
def test_the_kfp_sdk_loads_and_runs_a_pipeline(project, cluster, branches):
    project.flow(FLOW.replace("train, _ = parts", "train = parts.train or []") if branches else FLOW)
    project.write("word.txt", "word")
    data = project.write("../data", "1 2\n30 40")
    compiled = project.oarlock("compile", "flow.py", "main", "--to=kfp", "--data", data)
    assert ("becomes one step" in compiled.err and "train = parts.train or []" in compiled.err) == branches
    spec = yaml.safe_load(compiled.out)
    assert (len(spec["root"]["dag"]["tasks"]), "hunter2" in compiled.out) == (1 if branches else 5, False)
    executors = spec["deploymentSpec"]["executors"].values()
    assert "2048Mi" in [each["container"]["resources"].get("resourceMemoryRequest") for each in executors]
    project.oarlock("gc")
    project.store.move_to_another_machine()
    for file in data, project.dir / "flow.py", project.dir / "word.txt":
        file.unlink()
    script, file = project.write("../locally.py", LOCALLY), project.write("../pipeline.yaml", "")
    file.write_text(compiled.out)
    project.run(BIN.parent / "peers/kfp/bin/python", script, file, project.base / "root", cwd=project.base)
    assert [note["words"] for note in project.notes("said")] == [[6, {"sum": 140}], ["last"]]
    assert project.show()["result"] == (["word"] if branches else "word")


TRAINS = """
    def fit(steps: int) -> float:
        import torch, oarlock.torch as ot
        net = torch.nn.Linear(1, 1, bias=False)
        model, optimizer = ot.prepare(net, torch.optim.SGD(net.parameters(), 0.3))
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.ones(1)) - ol.context().rank).square().sum().backward()
            optimizer.step()
        return net.weight.item()

    def fit_tf(steps: int) -> float:
        import tensorflow as tf
        strategy, rank = tf.distribute.MultiWorkerMirroredStrategy(), ol.context().rank
        with strategy.scope():
            weight = tf.Variable(3.0, aggregation=tf.VariableAggregation.MEAN)
        for _ in range(steps):
            strategy.run(lambda: weight.assign_sub(0.6 * (weight - rank)))
        return float(weight.numpy())

    pytorchjob = trainjob = ol.task(fit, gang=ol.Torch(2, 1))
    tfjob = ol.task(fit_tf, gang=ol.TensorFlow(chief=1, workers=1))
"""


def as_its_operator_would(resource):
    """Each pod's spec, with the variables that the operator adds."""
    spec = resource["spec"]

    def of_torch(rank):
        variables = {
            "NNODES": 2,
            "NODE_RANK": rank,
            "NPROC_PER_NODE": 1,
            "MASTER_ADDR": "master-0",
            "MASTER_PORT": 23456,
        }
        return {f"PET_{name}": value for name, value in variables.items()}

    if resource["kind"] == "TrainJob":
        [job] = spec["runtimePatches"][0]["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
        pod, trainer = job["template"]["spec"]["template"]["spec"], spec["trainer"]
        pod["containers"][0] |= {key: trainer[key] for key in ("image", "command", "args", "env")}
        return [("node", pod, of_torch(rank)) for rank in range(trainer["numNodes"])]
    replicas = spec.get("pytorchReplicaSpecs") or spec["tfReplicaSpecs"]
    pods = [
        (role.lower(), each["template"]["spec"])
        for role, each in replicas.items()
        for _ in range(each["replicas"])
    ]
    if resource["kind"] == "PyTorchJob":
        return [
            ("pytorch", pod, of_torch(rank) | {"RANK": rank, "WORLD_SIZE": 2})
            for rank, (_, pod) in enumerate(pods)
        ]
    hosts = {role: [f"{role}-0:2222"] for role, _ in pods}
    return [
        ("tensorflow", pod, {"TF_CONFIG": json.dumps({"cluster": hosts, "task": {"type": role, "index": 0}})})
        for role, pod in pods
    ]


@pytest.mark.kubernetes
@pytest.mark.frameworks
@pytest.mark.parametrize("kind", ["pytorchjob", "tfjob", "trainjob"])
def test_the_api_server_takes_an_operator_s_resource_and_its_pods_train(project, cluster, kind):
    if not (schemas := os.environ.get("KUBEFLOW_SCHEMAS")):
        pytest.skip("needs KUBEFLOW_SCHEMAS, a directory with Kubeflow's *.crd.yaml.gz")
    schema = gzip.decompress(Path(schemas, f"{kind}s.crd.yaml.gz").read_bytes()).decode()
    name = cluster.kubectl("apply", "--server-side", "-oname", "-f-", input=schema).strip().partition("/")[2]
    project.flow(TRAINS)
    text = project.oarlock("compile", "flow.py", kind, "--to", kind, "--steps=20").out
    project.oarlock("gc")

    def served():
        """`kubectl wait` fails on a CRD that has no conditions yet, and this while another test adds one."""
        return subprocess.run(["kubectl", "api-resources", "-oname"], capture_output=True, text=True).stdout

    until(lambda: name in served().split(), f"the API server to serve {name}", pause=0.5)
    resource = json.loads(cluster.kubectl("create", "--validate=strict", "-ojson", "-f-", input=text))
    for run in range(2 if kind == "pytorchjob" else 1):
        for rank, (container, pod, variables) in reversed(list(enumerate(as_its_operator_would(resource)))):
            pod = json.loads(json.dumps(pod)) | {"restartPolicy": "Never"}
            assert pod["containers"][0]["name"] == container
            pod["containers"][0]["env"] += [
                {"name": name, "value": str(value)} for name, value in variables.items()
            ]
            cluster.apply(cluster.object("Pod", f"run{run}-{rank}", spec=pod))

        def phases():
            return {pod["status"]["phase"] for pod in cluster.get("pods")}

        until(lambda: not phases() & {"Pending", "Running"}, "the pods to end", pause=0.5)
        assert phases() == {"Succeeded"}, cluster.kubectl("logs", f"run{run}-0")
        # Each rank pulls the weight towards its own number.
        assert (project.show()["result"], len(project.runs())) == (pytest.approx(0.5, abs=1e-3), run + 2)
    cluster.kubectl("delete", "pods", "--all")
