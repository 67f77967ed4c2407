"""Images that are built with no daemon, pushed to a real registry and run in real pods."""

import base64
import hashlib
import http.client
import http.server
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import uuid
import zipfile
from pathlib import Path

import cloudpickle
import pytest
from kubernetes_bed import BASE

pytestmark = pytest.mark.kubernetes

FLOW = """
    import subprocess
    image = ol.Image(["--no-index", "--find-links wheels", "-r requirements.txt"], {arguments})
    if image.is_current():
        import tiny

    @ol.task(image=image, cache=True)
    def look(command: str = "tiny") -> list:
        import tiny
        printed = subprocess.check_output(command, shell=True, text=True)
        return [tiny.WORD, printed, image.is_current(), ol.Image().is_current(), ol.__file__, os.path.exists(tiny.__cached__)]
"""


def wheel(project, name, version, files, scripts=""):
    about = f"{name}-{version}.dist-info"
    files = files | {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{scripts}",
    }
    with zipfile.ZipFile(project.write(f"wheels/{name}-{version}-py3-none-any.whl", ""), "w") as archive:
        for path, text in (files | {f"{about}/RECORD": "".join(f"{path},,\n" for path in files)}).items():
            archive.writestr(path, text)


@pytest.fixture
def registry(project, cluster):
    """Its pods have this machine's bare Python, so Oarlock must come from the image."""
    name = f"localhost:5000/{uuid.uuid4().hex}"
    cluster.profile(registry=name, python=None, image=None)
    files = Path(cloudpickle.__file__).parent.glob("*.py")
    wheel(
        project,
        "cloudpickle",
        cloudpickle.__version__,
        {f"cloudpickle/{each.name}": each.read_text() for each in files},
    )
    for version in "1", "2":
        text = f"WORD = 'version {version}'\ndef main(): print(__import__('os').environ.get('GREETING'))"
        wheel(project, "tiny", version, {"tiny.py": text}, "tiny = tiny:main")
    project.write("requirements.txt", "tiny==1")
    return name


def flow(project, base=BASE, **arguments):
    arguments |= {
        "base": base,
        "env": {"GREETING": "hello", "PATH": f"{sys.base_prefix}/bin:/usr/bin:/busybox"},
    }
    project.flow(FLOW.format(arguments=", ".join(f"{name}={value!r}" for name, value in arguments.items())))


def layers(image):
    raw = subprocess.check_output(["skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{image}"])
    return [layer["digest"] for layer in json.loads(raw)["layers"]]


def built(run):
    return re.search(r"building (\S+)", run.err)[1]


def test_an_image_is_built_once_from_its_base_s_layers_and_runs(project, registry):
    flow(project)
    first = project.oarlock("run", "--json", "flow.py")
    site = f"/opt/oarlock/lib/python3.{sys.version_info.minor}/site-packages"
    assert json.loads(first.out)["result"] == [
        "version 1",
        "hello\n",
        True,
        False,
        f"{site}/oarlock/__init__.py",
        True,
    ]
    assert layers(built(first))[:-2] == layers(BASE)
    again = project.oarlock("run", "--json", "flow.py")
    assert ("building" in again.err, json.loads(again.out)["jobs"][0]["cached"]) == (False, True)

    project.write("requirements.txt", "tiny==2")
    changed = project.oarlock("run", "--json", "flow.py")
    shown = json.loads(changed.out)
    assert (shown["result"][0], shown["jobs"][0]["miss"]) == ("version 2", ["image changed"])
    # Oarlock's layer was made again, in another directory and at another time.
    assert [a == b for a, b in zip(layers(built(first)), layers(built(changed)), strict=True)] == [
        True,
        False,
        True,
    ]


class Guard(http.server.BaseHTTPRequestHandler):
    """Stands before the registry, and wants a password."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, reply = (
            401,
            [("WWW-Authenticate", 'Basic realm="test"'), ("Content-Length", "0")],
            b"",
        )
        if self.headers.get("Authorization") == "Basic " + base64.b64encode(b"me:right").decode():
            registry = http.client.HTTPConnection("localhost", 5000)
            registry.request(self.command, self.path, body, dict(self.headers))
            response = registry.getresponse()
            status, headers, reply = response.status, response.getheaders(), response.read()
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


def test_logins_come_from_docker_s_config_and_its_helpers(project, registry):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        flow(project, registry=registry.replace("localhost:5000", host))
        helper = f"""#!/bin/sh\ntest "$(cat)" = {host} && echo '{{"Username": "me", "Secret": "right"}}'"""
        project.write("../bin/docker-credential-test", helper).chmod(0o755)
        project.env |= {
            "DOCKER_CONFIG": str(project.base),
            "PATH": f"{project.base}/bin:{project.env['PATH']}",
        }

        def export(config, status=0):
            project.write("../config.json", json.dumps(config))
            return project.oarlock("compile", "flow.py", "--to=pytorchjob", status=status)

        def login(text):
            return {"auths": {host: {"auth": base64.b64encode(text).decode()}}}

        assert f"try `docker login {host}`" in export(login(b"me:wrong"), status=2).err
        pushed = built(export(login(b"me:right")))
        assert layers(pushed.replace(host, "localhost:5000"))[:-2] == layers(BASE)
        assert f"{pushed}@sha256:" in export({"credHelpers": {host: "test"}}).out
        assert "credential helper" in export({"credHelpers": {host: "absent"}}, status=2).err
        server.shutdown()


def test_apt_s_packages_go_through_buildah_and_cuda_brings_a_python(project, registry):
    # The bed has no way to Debian or to uv's downloads, so apt-get and Python are small stand-ins.
    project.write("../base/apt-get", '#!/bin/sh\nfor word; do echo "$word"; done > /etc/installed').chmod(
        0o755
    )
    project.write("../base/Dockerfile", f"FROM {BASE}\nCOPY apt-get /busybox/")
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{project.base}/graph"\nrunroot = "{project.base}/run"'
    project.env |= {
        "BUILDAH_ISOLATION": "chroot",
        "CONTAINERS_STORAGE_CONF": str(project.write("../storage.conf", storage)),
    }
    project.run("buildah", "build", "--tls-verify=false", f"--tag={registry}/base", "../base")
    project.run("buildah", "push", "--tls-verify=false", f"{registry}/base")
    version = ".".join(map(str, sys.version_info[:3]))
    python, short = (
        f'#!/bin/sh\nBROUGHT=yes exec {sys.base_prefix}/bin/python3 "$@"\n',
        version.rpartition(".")[0],
    )
    files = {
        "bin/python3": python,
        f"bin/python{short}": python,
        f"lib/python{short}/_sysconfigdata__linux_x86_64-linux-gnu.py": "# system configuration generated and used by the sysconfig module\n"
        "build_time_vars = {}\n",
    }
    with tarfile.open(archive := project.base / "python.tar.gz", "w:gz") as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"python/{name}")
            entry.size, entry.mode = len(text), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    download = dict(zip(("major", "minor", "patch"), sys.version_info, strict=False)) | {
        "name": "cpython",
        "arch": {"family": "x86_64", "variant": None},
        "os": "linux",
        "libc": "gnu",
        "prerelease": "",
        "variant": None,
        "url": archive.as_uri(),
        "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
    }
    downloads = project.write(
        "../downloads.json", json.dumps({f"cpython-{version}-linux-x86_64-gnu": download})
    )
    project.env["UV_PYTHON_DOWNLOADS_JSON_URL"] = str(downloads)

    flow(project, f"{registry}/base", apt=["git", "a; b"], cuda="12.8")
    assert (
        project.result("--command", "tail -n2 /etc/installed; echo $BROUGHT")["result"][1]
        == "git\na; b\nyes\n"
    )
    flow(project, f"{registry}/base", apt=["other"])
    without = {"PATH": str(Path(shutil.which("oarlock", path=project.env["PATH"])).parent)}
    assert "need buildah, podman or docker" in project.oarlock("run", "flow.py", env=without, status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"base": f"{BASE}:absent"}, f"the registry has no image {BASE}:absent"),
        ({"python": "3.9"}, "code can only travel from this"),
        ({"base": "Not A Name"}, "is not an image's name"),
        ({}, "tiny==3"),
    ],
)
def test_an_image_that_cannot_be_built_says_why(project, registry, arguments, message):
    project.write("requirements.txt", "tiny==3")
    flow(project, **arguments)
    assert message in project.oarlock("run", "flow.py", status=1).err
