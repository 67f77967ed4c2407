"""A namespace of tests/beds/cloud, in which a project's commands have the documented Role and no more."""

import contextlib
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import yaml
from harness import BIN, until
from stores import BucketStore

BASE = "localhost:5000/base"
ROLE = re.search(r"```yaml\n(.*?)```", (Path(__file__).parents[1] / "docs/kubernetes.md").read_text(), re.S)[
    1
]
# The base image has only BusyBox, and gets this machine's programs through these.
PROGRAMS = sorted({"/usr", *(each for each in (sys.base_prefix, sys.prefix) if not each.startswith("/usr"))})
FROM_SECRET = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


class Namespace:
    def __init__(self, project):
        self.project, self.name = project, f"test-{uuid.uuid4().hex[:8]}"
        project.store = BucketStore(project)
        subject = {"kind": "ServiceAccount", "name": "oarlock", "namespace": self.name}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "oarlock"}
        self.apply(
            self.object("Namespace", self.name),
            self.object("ServiceAccount", "oarlock"),
            self.object("ServiceAccount", "nobody"),
            self.object("Secret", "s3", stringData={name: os.environ[name] for name in FROM_SECRET}),
            yaml.safe_load(ROLE),
            self.object("RoleBinding", "oarlock", f"{role['apiGroup']}/v1", subjects=[subject], roleRef=role),
        )
        self.log_in("oarlock")
        self.profile()

    @staticmethod
    def object(kind, name, version="v1", **fields):
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}

    def kubectl(self, *words, input=None):
        """As the administrator."""
        done = subprocess.run(
            ["kubectl", "-n", self.name, *words], input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, *objects):
        self.kubectl("create", "--validate=strict", "-f-", input="\n".join(map(json.dumps, objects)))

    def log_in(self, account, server=None):
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", account).strip()}
        config["contexts"][0]["context"]["namespace"] = self.name
        config["clusters"][0]["cluster"]["server"] = server or config["clusters"][0]["cluster"]["server"]
        self.project.env["KUBECONFIG"] = str(self.project.write("../kubeconfig", json.dumps(config)))

    def profile(self, pod=(), container=(), shared=(), variables=(), **settings):
        """Writes the profile `cloud`, and has all commands use it. A setting that is `None` is left out."""
        paths = {
            f"host{at}": str(each) for at, each in enumerate([*PROGRAMS, self.project.env["NOTES"], *shared])
        }
        variables = {
            "NOTES": self.project.env["NOTES"],
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict(variables),
        }
        secrets = [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": "s3", "key": name}}} for name in FROM_SECRET
        ]
        volumes = [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]
        settings = {
            "backend": "kubernetes",
            "image": BASE,
            "python": str(BIN / "python"),
            "pod": {"serviceAccountName": "nobody", "volumes": volumes, **dict(pod)},
            "container": {
                "env": secrets + [{"name": name, "value": value} for name, value in variables.items()],
                "volumeMounts": [{"name": name, "mountPath": path} for name, path in paths.items()],
                "resources": {"requests": {"cpu": "1m"}},
                **dict(container),
            },
        } | settings
        lines = [f"{name} = {as_toml(value)}" for name, value in settings.items() if value is not None]
        self.project.write("oarlock.toml", "\n".join(["[profiles.cloud]", *lines]))
        self.project.env["OARLOCK_ON"] = "cloud"

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def pod(self, host):
        """The name of the pod with that host name that has not ended. Its status may lag."""
        running = (pod for pod in self.get("pods") if pod["status"]["phase"] in ("Pending", "Running"))
        return next(pod["metadata"]["name"] for pod in running if pod["spec"]["hostname"] == host)

    def evict(self, host):
        eviction = self.object("Eviction", name := self.pod(host), "policy/v1")
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction))

    def processes(self, host, suits=lambda _: True):
        found = []
        for each in self.project.processes(lambda env: env.get("HOSTNAME") == host):
            with contextlib.suppress(OSError, psutil.Error):
                found += [each] * suits(each)
        return found

    def kill(self, host):
        """As when the kernel kills a whole container."""
        self.processes(host, lambda each: "pod" in each.cmdline())[0].kill()

    def drain(self):
        def left():
            return self.kubectl("get", "jobs,pods,services", "-o", "name").split()

        until(lambda: not left(), lambda: f"{left()} to go", 60, pause=0.5)

    def close(self):
        self.kubectl("delete", "namespace", self.name, "--wait=false")
