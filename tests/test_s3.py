"""What only a store on S3 has: AWS's settings, URLs as inputs, and transfers."""

import json
import os
import pty

import pytest

pytestmark = pytest.mark.s3
KEY, SECRET, ENDPOINT = (
    os.environ.get(f"AWS_{name}") for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL")
)


def use_files(project, config, credentials=""):
    """The test bed also forbids asking for an instance's credentials."""
    for name in (
        "ACCESS_KEY_ID",
        "SECRET_ACCESS_KEY",
        "ENDPOINT_URL",
        "REGION",
        "DEFAULT_REGION",
        "ALLOW_HTTP",
    ):
        del project.env[f"AWS_{name}"]
    project.env["AWS_CONFIG_FILE"] = str(project.write("../config", config))
    project.env["AWS_SHARED_CREDENTIALS_FILE"] = str(project.write("../credentials", credentials))


@pytest.mark.parametrize("kind", ["default", "named", "process", "sso"])
def test_profiles_give_the_endpoint_and_the_credentials(project, kind):
    keys = f"aws_access_key_id = {KEY}\r\naws_secret_access_key={SECRET}\r\n"
    printed = json.dumps(
        {
            "Version": 1,
            "AccessKeyId": KEY,
            "SecretAccessKey": SECRET,
            "Expiration": "2999-01-01T00:00:00+00:00",
        }
    )
    project.write("../my bin/aws", f"#!/bin/sh\nseq 99999 >&2\necho '{printed}'").chmod(0o755)
    project.env["PATH"] = f"{project.base}/my bin:{project.env['PATH']}"
    source = {
        "process": f'credential_process = "{project.base}/my bin/aws" x',
        "sso": "sso_session = work",
    }.get(kind, "")
    if kind == "default":
        use_files(
            project,
            f"[default]\nregion = us-east-1\nendpoint_url = {ENDPOINT}\n",
            f"# mine\n[default]\n{keys}",
        )
    else:
        config = (
            f"[profile lab]\nservices = own\n{source}\n[services own]\ns3 =\n  endpoint_url = {ENDPOINT}\n"
        )
        use_files(
            project, config, "[default]\naws_access_key_id = wrong\n" + f"[lab]\n{keys}" * (kind == "named")
        )
        project.env["AWS_PROFILE"] = "lab"
    project.flow("main = ol.task(lambda: print('hi') or 7)")
    assert project.result("main")["result"] == 7
    assert project.oarlock("logs", "last").out == "hi\n"
    assert not any(SECRET.encode() in project.store.read(key) for key in project.store.sizes(""))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"OARLOCK_STORE": "s3://absent/x"}, "The specified bucket does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "signature we calculated does not match"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "at 127.0.0.1:9: Connection refused"),
        ({"AWS_PROFILE": "nobody"}, "no such profile"),
        ({"AWS_ACCESS_KEY_ID": ""}, "there are no credentials for S3"),
        ({"OARLOCK_STORE": "gs://bucket"}, "neither a directory nor s3://"),
    ],
)
def test_a_store_that_cannot_be_used_is_one_clear_line(project, env, message):
    project.flow("main = ol.task(lambda: probe.ran('main'))")
    for command in ["ls"], ["run", "flow.py", "main"], ["launch", "flow.py"]:
        [line] = project.oarlock(*command, env=env, status=2).err.splitlines()
        assert message in line


def test_urls_are_inputs_whatever_the_store(project):
    for key, text in (
        ("in/a b.txt", "one"),
        ("in/sub/c.txt", "two"),
        ("in/sub/", ""),
        ("in/empty/", ""),
        ("in/none.txt", ""),
    ):
        project.store.write(key, text.encode())
    project.flow(
        """
        @ol.task(cache=True)
        def read(file: ol.File, folder: ol.Dir):
            assert (folder / "empty").is_dir() and (folder / "none.txt").is_file()
            return file.name, file.read_text(), (folder / "sub/c.txt").read_text(), str(file).startswith("s3://")
        @ol.workflow
        def main(url: str):
            return [read(ol.File(f"{url}/a b.txt", copy=copy), ol.Dir(url, copy=copy)) for copy in (True, False)]
        """
    )
    args, env = ("main", "--url", f"{project.store.url}in"), {"OARLOCK_STORE": "local"}
    assert project.result(*args, env=env)["result"] == [
        ["a b.txt", "one", "two", copy] for copy in (False, True)
    ]
    assert [job["cached"] for job in project.result(*args, env=env)["jobs"]] == [True, True]
    project.store.write("in/sub/c.txt", b"new")
    assert [each[2] for each in project.result(*args, env=env)["result"]] == ["new", "new"]
    assert (
        "s3://test/none does not exist"
        in project.oarlock("run", "flow.py", "read", "--file=s3://test/none", "--folder=.", status=2).err
    )


def test_a_large_file_streams_both_ways_with_a_progress_bar(project):
    project.flow(
        """
        @ol.task
        def make() -> ol.File:
            with open(path := ol.context().workdir / "large.bin", "wb") as file:
                file.truncate(600 << 20)
                file.write(b"begins")
            return ol.File(path)
        """
    )

    def on_terminal(*command):
        ours, theirs = pty.openpty()
        run = project.start("oarlock", *command, stderr=theirs, env={"TERM": "xterm"})
        os.close(theirs)
        seen, peak = b"", 0
        while run.process.poll() is None:
            peak = max(peak, *project.peak_memories())
            try:
                seen += os.read(ours, 1 << 16)
            except OSError:
                break
        run.finish()
        assert b"] " in seen
        assert b" of 600.0 MiB" in seen
        assert peak < 200 << 20

    on_terminal("run", "flow.py", "make")
    project.store.move_to_another_machine()
    on_terminal("get", "last", "out")
    with (project.dir / "out/large.bin").open("rb") as file:
        assert (file.read(7), file.seek(0, os.SEEK_END)) == (b"begins\0", 600 << 20)
