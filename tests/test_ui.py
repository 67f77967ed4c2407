"""The web page in a real Chromium, and its server's guards."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import urllib.parse

import psutil
import pytest
from harness import PATIENCE, until
from playwright.sync_api import expect, sync_playwright

SCRIPT = "<img src=x onerror=window.hacked=1><script>window.hacked=1</script>"
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>localStorage.hacked=1</script></svg>'


@contextlib.contextmanager
def served(project):
    server = project.start("oarlock", "ui", "--port=0")
    server.link = until(lambda: server.out.endswith("\n") and server.out.strip(), "the link")
    server.address = urllib.parse.urlsplit(server.link)
    yield server
    server.process.send_signal(signal.SIGINT)
    server.finish(-signal.SIGINT)


def fetch(server, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(server.address.netloc)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def ask(server, route, **query):
    status, _, body = fetch(server, f"/api/{route}?{server.address.query}&{urllib.parse.urlencode(query)}")
    assert status == 200, body
    return json.loads(body)


@pytest.fixture
def page(project):
    """It is at the server's link. Fails the test if it meets an error, or asks anything of another host."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with served(project) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, timeout=PATIENCE * 1000)
        page, errors, hosts = browser.new_page(), [], set()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console",
            lambda message: (
                message.type == "error" and "Failed to load" not in message.text and errors.append(message)
            ),
        )
        page.on("request", lambda request: hosts.add(urllib.parse.urlsplit(request.url).netloc))
        page.goto(server.link)
        yield page
        assert page.evaluate("window.hacked ?? localStorage.hacked") is None
        browser.close()
    assert (errors, hosts) == ([], {server.address.netloc})


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


@pytest.mark.stores
def test_a_run_is_followed_live_down_to_the_cause_of_its_failure(project, page):
    project.flow(f"""
        import pathlib

        @ol.task(cache=True)
        def draw() -> ol.Dir:
            (out := ol.context().workdir / "plots").mkdir()
            (out / "plot.svg").write_text({SVG!r})
            (out / "page.html").write_text({SCRIPT!r})
            return ol.Dir(out)

        @ol.task(gang=ol.Torch(procs_per_node=2), retries=1)
        def train(plots: ol.Dir, lr: float):
            me = ol.context()
            print("hello from", me.rank, {SCRIPT!r}, flush=True)
            ol.log(loss=1.5, **{{{SCRIPT!r}: 1}})
            probe.wait_for("go")
            print("a needle", flush=True)
            ol.log(loss=0.25)
            probe.wait_for("fail")
            if me.rank:
                raise ValueError({SCRIPT!r})

        @ol.workflow(experiment={SCRIPT!r})
        def main(lr: float):
            draw()
            train(draw.submit(), lr)
    """)
    expect(page.get_by_text("No runs yet")).to_be_visible()
    assert "token" not in page.url
    running = project.start("oarlock", "run", "flow.py", "main", "--lr=0.125")
    page.get_by_role("link", name="main").press("Enter")
    graph = part(page, "Graph")
    expect(graph.locator(".cells a.cached")).to_have_count(1)
    expect(graph.locator(".edge.input")).to_have_count(1)
    expect(part(page, "Inputs")).to_contain_text("0.125")
    graph.locator("a.node.running", has_text="train").press("Enter")
    assert re.search(r"/runs/\w+/jobs/\w+$", page.url)

    loss, lines = page.get_by_role("figure", name="loss"), part(page, "Logs").locator(".row")
    expect(loss.locator(".last")).to_have_text("1.5")
    expect(lines).to_have_count(2)
    project.write("go", "")
    expect(loss.locator(".last")).to_have_text("0.25")
    expect(lines).to_have_count(4)
    expect(page.get_by_role("figure", name="Memory")).to_contain_text("rank 1")
    is_blue = "it => it.getContext('2d').getImageData(0, 0, it.width, it.height).data.some((v, at, all) => v == 59 && all[at + 2] == 246)"
    until(lambda: loss.locator("canvas").evaluate(is_blue), "the curve")
    page.get_by_label("Rank of the logs").select_option("1")
    page.get_by_label("Search logs").fill("HELLO")
    page.reload()
    expect(lines).to_have_text([re.compile(f"rank 1hello from 1 {re.escape(SCRIPT)}")])

    inputs = part(page, "Inputs")
    inputs.scroll_into_view_if_needed()
    expect(inputs.get_by_role("img", name="plots/plot.svg")).to_have_js_property("naturalWidth", 9)
    with page.expect_download() as download:
        inputs.get_by_role("link", name="plots/page.html").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("page.html", SCRIPT)
    with page.expect_download():
        page.evaluate("location = document.querySelector('.images img').src")

    project.write("fail", "")
    running.finish(1)
    expect(part(page, "Cause")).to_contain_text(
        re.compile(r"rank 1 on .* raised ValueError \(attempt 2 of 2\)")
    )
    expect(part(page, "Cause")).to_contain_text(SCRIPT)
    expect(part(page, "Timeline").locator(".track .lost")).to_have_count(2)
    page.get_by_label("Breadcrumb").get_by_role("link", name="main").click()
    expect(graph.locator("a.node.failed")).to_contain_text("train")
    project.oarlock("rm", "last")
    expect(page.get_by_role("alert")).to_contain_text("no run matches")


def test_runs_are_searched_filtered_and_compared_by_keyboard(project, page):
    project.flow("""
        @ol.task
        def train(lr):
            ol.log(loss=lr * 2, flat=1.0, huge=-1e300, tiny=0)
            ol.log(flat=1.0000001192092896, huge=1e300, tiny=1e-30)
            assert lr < 3

        def main(lr, batch=64):
            train(lr)

        for name, lr in ("small", 1), ("small", 2), ("large", 3):
            ol.workflow(name=f"flow_{lr}", experiment=name)(main)(lr)
    """)
    project.run("python", "flow.py", status=1)
    names = part(page, "Runs").locator("a.name")
    expect(names).to_have_text(["flow_3", "flow_2", "flow_1"])
    page.keyboard.type("/OW_2")
    expect(names).to_have_text(["flow_2"])
    page.get_by_label("Search runs").fill("")
    page.get_by_role("button", name="failed").press("Enter")
    expect(names).to_have_text(["flow_3"])
    page.get_by_label("Experiment").select_option("small")
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.get_by_role("button", name="all").press("Enter")
    page.reload()
    expect(names).to_have_text(["flow_2", "flow_1"])
    for box in page.get_by_role("checkbox").all():
        box.press("Space")
    page.get_by_role("link", name="Compare 2 runs").press("Enter")
    expect(page.get_by_role("figure", name="loss").locator(".legend b")).to_have_text(["4", "2"])
    expect(part(page, "Inputs and results").locator(".differs")).to_have_text(["2", "1", "4", "2"])
    expect(page.locator("canvas")).to_have_count(4)
    page.get_by_label("Scale").select_option("log")
    expect(page.get_by_role("row", name="batch")).to_contain_text("6464")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.get_by_role("button", name="Dark theme").press("Enter")
    page.reload()
    assert background() != light
    page.go_back()
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(2)
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_text("No models yet")).to_be_visible()


@pytest.mark.frameworks
def test_a_job_shows_its_recovery_and_a_model_its_lineage(project, page):
    project.flow("""
        import torch
        from oarlock.torch import Checkpointer

        @ol.task(retries=1)
        def tune(width: int):
            model = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.ReLU())
            checkpoints = Checkpointer(model=model, every=1000)
            checkpoints.restore()
            checkpoints.step(), checkpoints.save(), checkpoints.wait()
            assert ol.context().attempt
            ol.save_model(model, "base")
            ol.save_model(ol.load_model("base"), "tuned", torch.ones(1, 3), tags=["best"])
            return model
    """)
    project.result("tune", "--width=5")
    page.get_by_role("link", name="tune").click()
    expect(part(page, "Timeline").locator(".track .save")).to_have_count(2)
    expect(part(page, "Timeline").locator(".track .recovery")).to_have_count(1)
    expect(part(page, "Model in the result")).to_contain_text("20 parameters")
    page.get_by_role("link", name="Models").click()
    page.get_by_role("link", name="tuned:1").click()
    expect(part(page, "Signature")).to_contain_text("float32[1, 5]")
    expect(part(page, "Layers").locator(".edge")).to_have_count(2)
    expect(part(page, "Lineage")).to_contain_text(re.compile("tune.*base:1.*width5.*flow.py"))
    part(page, "Lineage").get_by_role("link", name="base:1").click()
    expect(part(page, "Lineage")).to_contain_text("Loaded fortuned:1")


def test_the_server_is_for_whoever_has_the_link_and_unpickles_nothing(project):
    project.flow("""
        class Trap:
            def __reduce__(self):
                return os.mkdir, ("sprung",)

        @ol.task
        def make():
            ol.log(**{"=1+1": 2})
            return Trap()

        make.submit().wait()
    """)
    project.run("python", "flow.py")
    with served(project) as server:
        token = server.address.query
        assert [each.laddr.ip for each in psutil.Process(server.pid).net_connections()] == ["127.0.0.1"]
        for route in (
            "runs",
            "run?id=last",
            "curves?id=last",
            "logs?id=last",
            "models",
            "metrics.csv?id=last",
            "file?hash=0",
        ):
            assert fetch(server, f"/api/{route}")[0] == 401
        assert fetch(server, f"/api/runs?{token[:-1]}")[0] == fetch(server, "/api/runs?token=")[0] == 401
        assert fetch(server, "/api/runs", Authorization=f"Bearer {token[6:]}", Host="localhost:9")[0] == 200
        for host in "evil.example", "localhost.evil.example:80", "127.0.0.1:80@evil.example", "":
            assert (
                fetch(server, f"/api/runs?{token}", Host=host)[0] == fetch(server, "/", Host=host)[0] == 403
            )
        for path in (
            "/assets/../../flow.py",
            "/flow.py",
            "/api/file?hash=../../flow.py",
            "/api/model?id=../format:1",
        ):
            assert fetch(server, f"{path}{'&' if '?' in path else '?'}{token}")[0] == 404
        _, headers, body = fetch(server, "/runs/last")
        assert "script-src 'self';" in headers["Content-Security-Policy"]
        assert token[6:].encode() not in body

        assert ask(server, "run", id="last")["result"]["value"] == {"kind": "object", "type": "__main__.Trap"}
        assert not (project.dir / "sprung").exists()
        assert b",make,'=1+1,0,0," in fetch(server, f"/api/metrics.csv?id=last&{token}")[2]
        busy = project.oarlock("ui", f"--port={server.address.port}", status=2)
        assert f"cannot listen on port {server.address.port}" in busy.err


@pytest.mark.stores
def test_the_tail_and_the_search_of_a_long_log_have_whole_lines(project):
    project.write(
        "train.py",
        """
        import os, sys, probe
        print("first of", probe.RANK, flush=True)
        if probe.RANK:
            for number in range(200_000):
                print(f"line {number:06} " + "." * (number % 50))
            os.write(1, b"\\r10%\\r100%" if not sys.stdout.flush() else b"")
        """,
    )
    project.launch("--nproc-per-node=2", "train.py", env={"OARLOCK_SHOW_RANKS": "none"})
    job = project.show()["jobs"][0]["id"]
    lines = [f"line {number:06} " + "." * (number % 50) for number in range(200_000)]
    with served(project) as server:

        def tail(**query):
            answer = ask(server, "logs", id=job, **query)
            return [line["text"] for line in answer["lines"]], answer["is_whole"]

        assert tail(lines=3, rank=1) == ([*lines[-2:], "100%"], False)
        assert tail(lines=20_000, rank=1) == ([*lines[-19_999:], "100%"], False)
        assert tail(rank=0) == (["first of 0"], True)
        assert tail(search="999 .") == ([line for line in lines if "999 ." in line], True)
