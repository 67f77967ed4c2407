"""What only Python 3.15 can say. `make test-conda` runs these."""

import sys

import pytest

pytestmark = [pytest.mark.newest, pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")]


def test_annotations_may_name_what_only_type_checkers_import(project):
    project.flow("""
        if typing.TYPE_CHECKING:
            from decimal import Decimal

        @dataclasses.dataclass
        class Settings:
            steps: int
            rate: Decimal | None = None

        class Pair(typing.NamedTuple):
            low: int
            high: int

        @ol.task(cache=True)
        def train(settings: Settings, rate: Decimal = None) -> tuple[Settings, Pair]:
            probe.ran("train")
            return settings, Pair(1, settings.steps)

        @ol.workflow
        def main(settings: Settings) -> Pair:
            same, pair = train(settings)
            assert same == settings
            return pair
    """)
    for _ in range(2):
        project.write("flow.py", "# a further line\n" + (project.dir / "flow.py").read_text())
        assert project.result("main", "--settings.steps=3")["result"] == {"low": 1, "high": 3}
    assert project.ran() == ["train"]
    assert "int" in project.oarlock("run", "flow.py", "main", "--settings.steps=x", status=2).err


def test_lazy_imports_travel_and_are_in_the_cache_key(project):
    project.flow("""
        lazy import first
        lazy from second import TENS

        @ol.task(cache=True)
        def add() -> int:
            probe.ran("add")
            return first.ones() + TENS
    """)
    for ones, tens in (1, 10), (1, 10), (2, 10), (2, 300):
        project.write("first.py", f"def ones(): return {ones}")
        project.write("second.py", f"TENS = {tens}")
        assert project.result("add")["result"] == ones + tens
    assert project.ran() == ["add"] * 3
