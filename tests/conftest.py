import os

import pytest
from harness import Project


@pytest.fixture
def project(tmp_path):
    """A directory to run real commands in. Fails the test if a process or a file outlives them."""
    project = Project(tmp_path)
    try:
        yield project
        project.assert_nothing_left()
    finally:
        project.close()


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, for namespaces, mounts and cgroups")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("OARLOCK_TESTS_NO_SKIP"):
        report.outcome = "failed"
    return report
