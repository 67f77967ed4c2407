"""Jobs in real pods, while all goes well."""

import json
import os
import signal

import pytest
import yaml
from harness import until
from kubernetes_bed import BASE

pytestmark = pytest.mark.kubernetes

WAITS = """
    import socket, time

    @ol.task(gang=ol.Torch(nodes=2, procs_per_node=1))
    def wait(word: str = "") -> str:
        print("hello from", ol.context().rank)
        probe.note("up", host=socket.gethostname())
        probe.wait_for_notes("go", 1)
        return word

    @ol.task
    def echo(word: str) -> str:
        probe.ran("echo")
        return word

    @ol.task
    def relay(word: str) -> str:
        return echo(word + "!")

    @ol.workflow
    def main() -> str:
        print("the workflow runs on", socket.gethostname())
        probe.note("driver", host=socket.gethostname())
        return relay(wait(echo(os.environ.get("WORD", "unset"))))
"""


def test_a_workflow_s_code_files_and_values_reach_its_pods_and_no_secret_does(project, cluster):
    project.flow("""
        import helper, pathlib, shutil, socket

        @ol.task(gang=ol.Torch(nodes=2, procs_per_node=2), cache=True, env={"TOKEN": "hunter2"})
        def look(data: ol.File) -> dict:
            print("hello from", ol.context().rank)
            host = socket.gethostname()
            probe.note("ran", name="look", host=host, size=os.environ["WORLD_SIZE"])
            return dict(
                files=sorted(str(each) for each in pathlib.Path().rglob("*") if each.is_file() and "pycache" not in str(each)),
                read=[data.read_text(), open("conf/a.yaml").read(), helper.WORD],
                variables=[os.environ["TOKEN"].upper(), os.environ["OF_PROGRAM"], os.environ.get("of_shell".upper()), helper.RATE],
                peer=socket.gethostbyname(f"{host}.{host[:-2]}.{os.environ['NAMESPACE']}.svc.cluster.local") == os.environ["MASTER_ADDR"],
                shm=shutil.disk_usage("/dev/shm").total > 2**30,
            )

        @ol.task(name="9/Écrire $(HOME) _" * 9)
        def write(number: int) -> ol.File:
            (path := ol.context().workdir / "out").write_text(str(number))
            return ol.File(path)

        @ol.workflow
        def main():
            os.environ["OF_PROGRAM"] = "set"
            return look(ol.File("data/ignored")), [file.read_text() for file in write.map(range(2))]
    """)
    cluster.profile(variables={"NAMESPACE": cluster.name})
    left_out = (
        ".env",
        "conf/.env.local",
        "conf/tls.key",
        ".aws/credentials",
        "env/pyvenv.cfg",
        "env/lib.py",
        "big.bin",
    )
    for name in *left_out, "data/ignored", "data.csv", "conf/a.yaml":
        project.write(name, name)
    project.write("conf/account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    project.write(".gitignore", "data/\n*.csv\nprivate.py\n")
    project.write(".oarlockignore", "*.bin\n!data.csv\n")
    project.write("helper.py", "import os\nWORD, RATE = 'first', os.environ.get('RATE')")
    project.write("private.py", "")
    project.write("kept.csv", "")
    project.run("sh", "-c", "git init -q && git add -f kept.csv")
    project.env["RATE"] = "0.5"
    run = project.oarlock("run", "--json", "flow.py", env={"OF_SHELL": "set"})
    seen, written = json.loads(run.out)["result"]
    sent = ".gitignore .oarlockignore conf/a.yaml data.csv flow.py helper.py kept.csv oarlock.toml probe.py pyproject.toml"
    assert seen == {
        "files": sent.split(),
        "read": ["data/ignored", "conf/a.yaml", "first"],
        "variables": ["HUNTER2", "set", None, "0.5"],
        "peer": True,
        "shm": True,
    }
    assert written == ["0", "1"]
    assert [(note["rank"], note["host"][-2:], note["size"]) for note in project.notes("ran")] == [
        (rank, f"-{rank // 2}", "4") for rank in range(4)
    ]
    assert (run.err.count("hello from"), "[look] hello from 0" in run.err) == (1, True)
    assert project.oarlock("logs", "last").out.count("hello from") == 4
    assert not [key for key in project.store.sizes("") if b"hunter2" in project.store.read(key)]

    project.write("flow.py", (project.dir / "flow.py").read_text().replace("range(2)", "range(0)"))
    assert project.result()["jobs"][0]["cached"]
    assert project.result(env={"RATE": "0.7"})["result"][0]["variables"][3] == "0.7"
    project.write("helper.py", "WORD = RATE = 'second'")
    assert project.result()["result"][0]["read"][2] == "second"


def test_a_dry_run_prints_manifests_that_the_cluster_takes(project, cluster):
    cluster.profile(labels={"kueue.x-k8s.io/queue-name": "gpu"}, pod={"nodeSelector": {"pool": "no"}})
    project.flow("""
        big = ol.Resources(cpu="500m", memory="8Gi", gpu=2, gpu_type="A100", disk="1G")
        gang = ol.TensorFlow(chief=1, workers=2, ps=1, resources={"ps": ol.Resources(cpu=3)})

        @ol.task(gang=gang, resources=big, limits=ol.Resources(memory="9Gi"), env={"TOKEN": "hunter2"}, name="yes")
        def train(): ...
    """)
    text = project.oarlock("run", "--dry-run", "flow.py").out
    trainers, servers, service = objects = list(yaml.safe_load_all(text))
    assert [(job["spec"]["completions"], job["spec"]["completionMode"]) for job in objects[:2]] == [
        (3, "Indexed"),
        (1, "Indexed"),
    ]
    pod, of_server = (job["spec"]["template"]["spec"] for job in (trainers, servers))
    assert pod["containers"][0]["resources"] == {
        "requests": {"cpu": "500m", "memory": "8192Mi", "ephemeral-storage": "1000000000"},
        "limits": {"memory": "9216Mi", "nvidia.com/gpu": "2"},
    }
    assert pod["nodeSelector"] == {"pool": "no", "nvidia.com/gpu.product": "A100"}
    assert of_server["containers"][0]["resources"] == {
        "requests": {"cpu": "3000m"},
        "limits": {"memory": "9216Mi"},
    }
    assert (service["spec"]["clusterIP"], trainers["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (
        "None",
        "gpu",
    )
    assert "hunter2" not in text
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in text
    assert (list(project.store.sizes("")), cluster.get("jobs")) == (["format"], [])
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", input=text)


def test_roles_with_their_own_resources_form_one_gang(project, cluster):
    project.flow("""
        import json
        own = {"ps": ol.Resources(cpu="2m"), "chief": ol.Resources(gpu=1)}

        @ol.task(gang=ol.TensorFlow(chief=1, workers=1, ps=1, resources=own))
        def train():
            probe.note("up", config=json.loads(os.environ["TF_CONFIG"]))
            probe.wait_for_notes("up", 4 if ol.context().role == "ps" else 3)
    """)
    project.result()
    configs = [note["config"] for note in project.notes("up")]
    assert sorted(each["task"]["type"] for each in configs) == ["chief", "ps", "worker"]
    assert all(each["cluster"] == configs[0]["cluster"] for each in configs)
    assert len({address.split(":")[0] for [address] in configs[0]["cluster"].values()}) == 3


def test_a_script_runs_with_a_store_on_a_shared_volume(project, cluster):
    store = project.env["OARLOCK_STORE"] = str(project.base / "$(shared)")
    project.write("train.py", "import os, sys; print(os.environ['RANK'], sys.argv[1:], os.environ['RATE'])")
    assert "pods cannot see the store" in project.launch("train.py", status=2).err
    os.mkdir(store)
    cluster.profile(shared=[store])
    run = project.launch("--nnodes=2", "train.py", "a b", "$(HOME)", env={"RATE": "7"})
    assert sorted(run.out.splitlines()) == [f"{rank} ['a b', '$(HOME)'] 7" for rank in (0, 1)]
    assert project.show()["jobs"][0]["kubernetes_job"].startswith("train-py-")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_source": "1Mi"}, ["at most 1.0 MiB", "2.0 MiB  models/big.pt\n", ".gitignore"]),
        ({"pod": {"nodeselector": {"a": "b"}}}, ['unknown field "spec.template.spec.nodeselector"']),
        ({"container": {"command": ["sh"]}}, ["container.command is for Oarlock to set"]),
        ({"image": None}, ["needs a container image"]),
        ({"context": "elsewhere"}, ["elsewhere"]),
        ({"namespace": "default"}, ["forbidden", 'cannot create resource "jobs"']),
    ],
)
def test_what_cannot_be_submitted_is_refused_with_its_cause(project, cluster, settings, words):
    cluster.profile(**settings)
    project.flow(WAITS)
    project.write("models/big.pt", "x" * 2**21)
    errors = project.oarlock("run", "flow.py", "echo", "--word=a", status=1).err
    assert all(each in errors for each in words), errors


def test_a_detached_workflow_outlives_its_laptop_and_its_own_pod(project, cluster):
    cluster.profile(pod={"serviceAccountName": "oarlock"}, keep=1)
    project.flow(WAITS)
    project.write("private.py", "TOKEN = 'hunter3'")
    project.write(".gitignore", "private.py")
    run = project.oarlock("run", "--detach", "flow.py", "main", env={"WORD": "done"}).out.strip()
    until(lambda: not project.processes(lambda env: "OARLOCK_POD_IP" not in env), "the laptop to fall idle")
    (project.dir / "flow.py").unlink()
    project.notes("up", 2)
    assert not [key for key in project.store.sizes("") if b"hunter3" in project.store.read(key)]
    cluster.evict(project.notes("driver")[0]["host"])
    project.notes("driver", 2)
    elsewhere = {"KUBECONFIG": "/dev/null", "XDG_CACHE_HOME": str(project.base / "elsewhere")}
    following = project.start("oarlock", "logs", "-f", run, env=elsewhere)
    until(lambda: "hello from 1" in following.out, "the log")
    assert [each["status"] for each in project.runs()] == ["running"]
    project.say("go")
    assert project.oarlock("wait", run, env=elsewhere).out.strip() == '"done!"'
    assert following.finish().out.count("the workflow runs on main-") == 2
    assert (len(project.notes("up")), project.ran()) == (2, ["echo", "echo"])


def test_a_detached_workflow_says_which_right_or_module_its_pod_lacks(project, cluster):
    cluster.profile(keep=1)
    project.flow(WAITS)
    project.oarlock("run", "--detach", "flow.py", "main")
    project.library("only_here", "")
    project.flow("import only_here\n@ol.workflow\ndef main(): ...", "other.py")
    project.oarlock("run", "--detach", "other.py")
    until(lambda: not cluster.get("jobs"), "the Jobs to go", pause=0.5)
    lacks_module, lacks_right = (
        project.oarlock("wait", each["run"], status=1).err for each in project.runs()
    )
    assert "No module named 'only_here'" in lacks_module
    assert "is forbidden" in lacks_right
    assert "serviceAccountName" in lacks_right


@pytest.mark.parametrize(
    "how", ["ctrl-c", "cancel", "cancel with no kubeconfig", "kubectl", "workflow", "workflow by kubectl"]
)
def test_stopping_leaves_nothing(project, cluster, how):
    cluster.profile(pod={"serviceAccountName": "oarlock"}, keep=1 if "kubeconfig" in how else 600)
    project.flow(WAITS)
    words = (
        "oarlock",
        "run",
        *["--detach"] * (how != "ctrl-c"),
        "flow.py",
        "main" if "workflow" in how else "wait",
    )
    if "workflow" in how:
        project.flow(WAITS.replace('relay(wait(echo(os.environ.get("WORD", "unset"))))', "wait()"))
    run = project.start(*words)
    host = project.notes("up", 2)[0]["host"]
    if how == "ctrl-c":
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
    elif how == "workflow by kubectl":
        cluster.kubectl("delete", "job", project.notes("driver")[0]["host"][:-2])
        project.oarlock("wait", "last", status=1)
    elif how == "kubectl":
        cluster.kubectl("delete", "job", host[:-2])
        assert "its Job was deleted" in project.oarlock("wait", "last", status=1).err
    else:
        project.oarlock("cancel", "last", env={"KUBECONFIG": "/dev/null"} if "kubeconfig" in how else {})
    if how in ("ctrl-c", "cancel", "workflow"):
        assert not cluster.get("jobs,pods")
    assert project.show()["status"] == "cancelled"
    assert project.oarlock("logs", "last").out.count("hello from") == 2


def test_a_second_ctrl_c_skips_the_grace_period(project, cluster):
    cluster.profile(grace="1h")
    project.flow(
        WAITS.replace(
            'print("hello', 'import signal; signal.signal(15, lambda *_: probe.note("deaf")); print("hello'
        )
    )
    run = project.start("oarlock", "run", "flow.py", "wait")
    for event in "up", "deaf":
        project.notes(event, 2)
        run.process.send_signal(signal.SIGINT)
    run.finish(130)


def test_jobs_wait_for_a_quota_and_a_resume_goes_on_where_the_run_ran(project, cluster):
    cluster.kubectl("create", "quota", "few", "--hard=count/jobs.batch=1")
    until(lambda: cluster.get("quota")[0]["status"].get("used"), "the quota to hold", pause=0.2)
    text = "@ol.task\ndef where(_):\n    return 'OARLOCK_POD' in os.environ\n@ol.workflow\ndef main():\n    return where.map({})"
    project.flow(text.format("[1, 2]) + 1 / (0"))
    assert "waits: jobs.batch" in project.oarlock("run", "flow.py", status=1).err
    project.flow(text.format("[1, 2, 3]"))
    assert project.oarlock("resume", "last", env={"OARLOCK_ON": ""}).out == "[True, True, True]\n"


def test_doctor_checks_access_rights_the_store_and_the_registry(project, cluster):
    def findings(status):
        found = json.loads(project.oarlock("doctor", "--json", "--nodes=1", status=status).out)["findings"]
        return {each["check"]: each for each in found}

    project.library("torch", "")
    cluster.profile(registry="localhost:5000/team")
    found = findings(0)
    assert [found[name]["status"] for name in ("access", "rights", "registry", "store", "network")] == [
        "ok"
    ] * 5
    assert (found["pods' rights"]["status"], "create jobs" in found["pods' rights"]["message"]) == (
        "warning",
        True,
    )
    cluster.profile(registry="localhost:1/team", image=f"{BASE}:absent")
    found = findings(1)
    assert [found[name]["status"] for name in ("registry", "image")] == ["problem"] * 2
    cluster.log_in("nobody")
    assert "may not create jobs, delete jobs" in findings(1)["rights"]["message"]
    cluster.log_in("nobody", "https://127.0.0.1:1")
    assert "cannot reach https://127.0.0.1:1" in findings(1)["access"]["message"]
