"""What the manual tells a newcomer to type."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.frameworks
def test_the_readme_s_workflow_trains_only_what_is_new(project):
    text = (ROOT / "README.md").read_text()
    project.write("flow.py", re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"^oarlock run flow\.py.*", text, re.MULTILINE)
    assert [project.run(*shlex.split(each, comments=True)).out for each in commands] == ["0.4\n", "0.8\n"]
    assert [job["cached"] for job in project.show()["jobs"]] == [True, False]


def test_links_lead_to_pages_and_headings():
    for page in PAGES:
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
