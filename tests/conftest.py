import os
import signal
import uuid
from pathlib import Path

import pytest
import slurm_bed
from harness import Project, until
from kubernetes_bed import Namespace
from stores import BucketStore, DirectoryStore


def pytest_configure():
    # A shell has its background jobs ignore Ctrl-C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    def is_usual(item):
        usually = item.get_closest_marker("usually")
        return not usually or item.callspec.id in usually.args or config.getoption("all_variants")

    config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
    items[:] = filter(is_usual, items)


def pytest_addoption(parser):
    parser.addoption("--all-variants", action="store_true", help="also those that `usually` leaves out")
    parser.addoption("--faults", type=int, default=6, help="in each round of the fault campaign")
    parser.addoption("--seeds", type=int, nargs="+", help="one for each round of it")
    parser.addoption("--s3", action="store_true", help="keep the store on the S3 server of tests/beds/s3")
    parser.addoption("--slurm", action="store_true", help="this runs in the cluster of tests/beds/slurm")
    parser.addoption("--kubernetes", action="store_true", help="this runs in the cluster of tests/beds/cloud")


@pytest.fixture
def project(tmp_path, request):
    """A directory to run real commands in. Fails the test if a process or a file outlives them."""
    if request.node.get_closest_marker("s3") and not request.config.getoption("s3"):
        pytest.skip("needs S3; `make test-s3` runs it")
    on_slurm = request.node.get_closest_marker("slurm")
    if on_slurm and not request.config.getoption("slurm"):
        pytest.skip("needs Slurm; `make test-slurm` runs it")
    project = Project(tmp_path)
    project.store = BucketStore(project) if request.config.getoption("s3") else DirectoryStore(project)
    try:
        yield project
        if on_slurm:
            slurm_bed.drain()
        project.assert_nothing_left()
    finally:
        if on_slurm:
            slurm_bed.ask("scancel", "--me")
        project.close()


@pytest.fixture
def cluster(project, request):
    """The project's commands run on Kubernetes. Fails the test if an object outlives them."""
    if not request.config.getoption("kubernetes"):
        pytest.skip("needs Kubernetes; `make test-kubernetes` runs it")
    namespace = Namespace(project)
    try:
        yield namespace
        namespace.drain()
    finally:
        namespace.close()


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, for namespaces, mounts and cgroups")


@pytest.fixture
def small_cgroup(root):
    """The file that moves a process into a cgroup with 300 MiB of memory."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        cgroup, limit = Path("/sys/fs/cgroup/memory" + own["memory"]), "memory.limit_in_bytes"
    else:
        cgroup, limit = Path("/sys/fs/cgroup" + own[""]).parent, "memory.max"
    cgroup /= f"oarlock-test-{uuid.uuid4()}"
    cgroup.mkdir()
    (cgroup / limit).write_text(str(300 << 20))
    yield cgroup / "cgroup.procs"
    until(lambda: not (cgroup / "cgroup.procs").read_text(), "the cgroup to empty")
    cgroup.rmdir()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("OARLOCK_TESTS_NO_SKIP"):
        report.outcome = "failed"
    return report
