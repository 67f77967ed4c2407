"""`log` beside TensorBoard's writer, and how soon the web page draws large things and new ones."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from timing import BIN, Row

LOGGING = """
import json, sys, time, torch, oarlock as ol
from torch.utils.tensorboard import SummaryWriter

def cost(write, value, calls=20_000):
    began = time.perf_counter()
    for step in range(calls):
        write(step, value)
    return (time.perf_counter() - began) / calls

# Its queue and its flushes are out of the way.
board = SummaryWriter("board", max_queue=10**6, flush_secs=10**6)
costs = []
for value in 0.5, torch.tensor(0.5):
    costs.append(cost(lambda step, value: ol.log(step, loss=value), value))
    costs.append(cost(lambda step, value: board.add_scalar("loss", value, step), value))
    board.flush()
print(json.dumps(costs))
"""
FLOW = """
import math, os, random, sys, time, oarlock as ol

@ol.task
def one(number: int): ol.log(score=number)

@ol.workflow
def fan(): one.map(range(1000))

@ol.task
def curve():
    for step in range(10**6):
        ol.log(loss=math.exp(-step / 3e5) + random.random() / 10)

@ol.task
def talk():
    for start in range(0, 10**7, 1000):
        sys.stdout.write("".join(f"line {number:08} {'.' * 93}\\n" for number in range(start, start + 1000)))
        time.sleep(0.0005)

@ol.task
def echo():
    for line in open("orders"):
        print("said", line.strip(), flush=True)
        ol.log(said=int(line))
"""


def _oarlock(directory: str, *args: str) -> str:
    env = os.environ | {"OARLOCK_SHOW_RANKS": "none"} if args[0] == "run" else None
    done = subprocess.run(
        [BIN / "oarlock", *args], cwd=directory, env=env, capture_output=True, text=True, check=True
    )
    return done.stdout


def logging(trials: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "logging_.py").write_text(LOGGING)
        samples = [json.loads(_oarlock(directory, "launch", "logging_.py")) for _ in range(trials)]
    costs = [statistics.median(each) * 1e6 for each in zip(*samples, strict=True)]
    for what, (ours, theirs) in ("a float", costs[:2]), ("a CPU tensor", costs[2:]):
        ratio = f"{theirs / ours:.0f}x (5x, and 10 µs)"
        yield (
            f"`log` of {what}",
            f"{ours:.1f} µs",
            f"`add_scalar` {theirs:.0f} µs",
            ratio,
            ours < min(10, theirs / 5),
        )


@contextlib.contextmanager
def _served(directory: str, page: Page) -> Iterator[str]:
    """A new server, which has read nothing yet."""
    command = [str(BIN / "oarlock"), "ui", "--port=0"]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip().replace("/?", "{}?")
        finally:
            page.goto("about:blank")
            server.terminate()


def _shown(page: Page, selector: str, text: str = "") -> None:
    """Returns once that has been painted."""
    page.evaluate(
        """async ([selector, text]) => {
            const frame = () => new Promise(requestAnimationFrame);
            while (![...document.querySelectorAll(selector)].some((each) => each.textContent.includes(text))) await frame();
            await frame(), await frame();
        }""",
        [selector, text],
    )


def _drawing(directory: str, page: Page, trials: int) -> Iterator[Row]:
    ids = {
        name: json.loads(_oarlock(directory, "run", "--json", "flow.py", name))["run"]
        for name in ("fan", "curve", "talk")
    }
    runs = Path(directory, ".oarlock/runs")
    assert sum(each.stat().st_size for each in runs.glob("*/logs/*")) > 1 << 30
    summary = json.loads(next(runs.glob("*/summary.json")).read_text())
    for number in range(10_000 - len(ids)):
        (home := runs / f"20260101T000000.{number:06}-{number:012x}").mkdir()
        (home / "summary.json").write_text(json.dumps(summary | {"run": f"{number:012x}"}))
    for what, path, selector, text in [
        ("a list of 10,000 runs", "/", "footer", "of 10,000 runs"),
        ("a curve of a million points", f"/runs/{ids['curve']}", "figure[aria-label=loss] canvas", ""),
        ("the tail of a 1 GiB log", f"/runs/{ids['talk']}", ".row", "line 09999999"),
        ("a run of 1,000 jobs", f"/runs/{ids['fan']}", ".node", "1,000 of 1,000"),
        ("a search for the first line of that log", f"/runs/{ids['talk']}", ".row", "line 00000000"),
    ]:
        times, is_search = [], "search" in what
        for _ in range(trials):
            with _served(directory, page) as link:
                began = time.perf_counter()
                page.goto(link.format(path) + "&find=line 00000000" * is_search, wait_until="commit")
                _shown(page, selector, text)
                times.append(time.perf_counter() - began)
        took = statistics.median(times)
        yield what, f"{took:.2f} s", "", "(none)" if is_search else "(1 s)", is_search or took < 1


def _following(directory: str, page: Page, trials: int) -> Row:
    os.mkfifo(orders := Path(directory, "orders"))
    run, delays = _oarlock(directory, "run", "--detach", "flow.py", "echo").strip(), []
    with _served(directory, page) as link, orders.open("w") as pipe:
        page.goto(link.format(f"/runs/{run}"))
        for number in range(100, 100 + 4 * trials):
            time.sleep(number % 7 / 10)
            began = time.perf_counter()
            print(number, file=pipe, flush=True)
            _shown(page, ".row", f"said {number}")
            _shown(page, "[aria-label=said] .last", str(number))
            delays.append(time.perf_counter() - began)
    _oarlock(directory, "wait", run)
    return "a new metric and line appear, at worst", f"{max(delays):.2f} s", "", "(2 s)", max(delays) < 2


def web_page(trials: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        Path(directory, "flow.py").write_text(FLOW)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        yield from _drawing(directory, page, trials)
        yield _following(directory, page, trials)
