"""Follows the manual as a newcomer does, and runs every sample on every page.

A sample whose first line is a comment with a file's name is saved as that file, for its page's commands to run.
Other Python runs as it is, after `PRELUDE`. A command that needs a cluster runs as far as looking for one.
"""

import itertools
import json
import re
import shlex
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import PATIENCE, until

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# These share one import of PyTorch.
ON_PYTORCH = ["checkpoints", "data", "pytorch", "models"]
LIGHT = [page for page in PAGES if page not in ("README", "frameworks", *ON_PYTORCH)]

# What the pages take the reader to have.
PRELUDE = """
import torch

images, labels = torch.rand(256, 4), torch.randint(2, (256,))
dataset = torch.utils.data.TensorDataset(images, labels)
loader = torch.utils.data.DataLoader(dataset, 64)
model, criterion = torch.nn.Linear(4, 2), torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train_step(model, loader, criterion, optimizer, device, args):
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
"""
PROGRAM = """
import oarlock as ol

@ol.task(gang=ol.Torch())
def train(epochs: int, strategy: str = "ddp"): ...

@ol.workflow
def main(epochs: int): ...

if __name__ == "__main__":
    print("rank", ol.context().rank)
"""
FILES = {"train.py": PROGRAM, "script.py": PROGRAM, "train.csv": "1,2\n3,4\n"}

RUN_EACH = "import runpy, sys\nfor file in sys.argv[1:]: runpy.run_path(file, run_name='__main__')"
NOT_OURS = "kubectl", "make", "pip", "sbatch"
NEEDS_A_CLUSTER = re.compile(r"^srun |--on |--nnodes ")


class Sample(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"# (\w+\.\w+)", self.text)
        return named and named[1]


def samples(*pages):
    fenced = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
    return [Sample(page, *each) for page in pages for each in fenced.findall(PAGES[page].read_text())]


def follow(project, *pages):
    """Returns each command that has run, with its output."""
    found, outputs = samples(*pages), []
    files = {each.file: each.text for each in found if each.file}
    for name, text in (FILES | files).items():
        project.write(name, text)
    for language, group in itertools.groupby(
        (each for each in found if not each.file), lambda it: it.language
    ):
        if language == "python":
            run_python(project, group)
        elif language == "sh":
            for line in "".join(each.text for each in group).splitlines():
                line = re.sub(r"\s+#.*", "", line)
                if NEEDS_A_CLUSTER.search(line) and not line.startswith(NOT_OURS):
                    check_flags(project, line)
                elif not line.startswith(NOT_OURS):
                    outputs.append((line, run_command(project, line)))
    for name in files:
        assert name == "oarlock.toml" or any(name in line.split() for line, _ in outputs), (
            f"nothing runs {name}"
        )
    return outputs


def run_python(project, group):
    files = [
        project.write(f"{each.page}_{index}.py", PRELUDE * (each.page in ON_PYTORCH) + each.text)
        for index, each in enumerate(group)
    ]
    project.run("python", "-c", RUN_EACH, *files)


def run_command(project, line):
    if not line.startswith("oarlock ui"):
        return project.run("bash", "-ec", line).out
    server = project.start(*shlex.split(line))
    until(lambda: server.out or server.process.poll() is not None, "the link")
    server.process.send_signal(signal.SIGINT)
    return server.finish(-signal.SIGINT).out


def check_flags(project, line):
    """The profile is read last, after the options and a function's inputs."""
    command = re.sub(r"--on \w+", "--on nowhere", re.search(r"oarlock [^|>]*", line)[0])
    refusal = project.start(*shlex.split(command), env={"OARLOCK_ON": "nowhere"})
    refusal.process.wait(PATIENCE)
    assert 'there is no profile "nowhere"' in refusal.err, line


@pytest.mark.frameworks
def test_the_quick_start(project):
    outputs = follow(project, "README")
    assert [out for line, out in outputs if " run " in line or " resume " in line] == [
        "0.4\n",
        "0.8\n",
        "0.8\n",
    ]
    assert [(run["job_count"], run["cached_count"]) for run in project.runs()[:2]] == [(2, 1), (2, 0)]


@pytest.mark.frameworks
def test_the_pages_on_pytorch(project):
    follow(project, *ON_PYTORCH)


@pytest.mark.frameworks
def test_the_page_on_tensorflow(project):
    assert follow(project, "frameworks") == [("oarlock run train.py train", "2.0\n")]


@pytest.mark.parametrize("page", [page for page in LIGHT if any(it.language for it in samples(page))])
def test_a_page_that_needs_no_framework(project, page):
    follow(project, page)


def test_no_sample_is_of_a_kind_that_nothing_checks():
    others = {(each.page, each.language) for each in samples(*PAGES) if not each.file}
    # `kubernetes_bed` applies the Role. A block without a language is output, or a diagram.
    assert {each for each in others if each[1] not in ("python", "sh", "")} == {
        ("kubernetes", "yaml"),
        ("reference", "json"),
    }


def test_the_profiles_load(project):
    for sample in (each for each in samples(*PAGES) if each.language == "toml"):
        project.write(sample.file, sample.text)
        [name] = re.findall(r"^\[profiles\.(\w+)]", sample.text, re.MULTILINE)
        # The script is looked for after the profile is read, and before its store or its cluster is asked.
        assert "cannot open the script" in project.launch("--on", name, "absent.py", status=2).err


def test_the_reference_has_every_command_and_only_real_flags(project):
    usages = " ".join(re.findall(r"^\| (`[a-z].*?) \|", PAGES["reference"].read_text(), re.MULTILINE))
    documented = dict(re.findall(r"`([a-z]+) ?([^`]*)`", usages))
    commands = re.findall(r"^  ([a-z]+)  ", project.oarlock("--help").out, re.MULTILINE)
    assert {*documented, "help"} == set(commands)
    for command, usage in documented.items():
        known = project.oarlock(command, "--help").out
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", f"{usage} --on")) <= set(
            re.findall(r"-[\w-]+", known)
        )


def test_the_reference_s_json_has_only_real_fields(project):
    def fields(value, path=""):
        for key, item in value.items() if isinstance(value, dict) else ():
            yield f"{path}.{key}"
            for each in item if isinstance(item, list) else [item]:
                yield from fields(each, f"{path}.{key}")

    [sample] = (each for each in samples("reference") if each.language == "json")
    project.flow("""
        @ol.task(retries=1)
        def train():
            return 1 / ol.context().attempt
    """)
    assert set(fields(json.loads(sample.text))) <= set(fields(project.result()))


def test_links_lead_to_pages_and_headings():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"


def test_bash_completes_commands_and_flags(project):
    script = """
        source <(oarlock launch --print-completion bash)
        COMP_WORDS=(oarlock met) COMP_CWORD=1; _oarlock oarlock met oarlock; echo "${COMPREPLY[@]}"
        COMP_WORDS=(oarlock ui --p) COMP_CWORD=2; _oarlock oarlock --p ui; echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], env=project.env, text=True) == "metrics\n--port\n"
