"""The architecture page leads to code that exists."""

import re

from tests.models import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
SOURCE = [file for top in ("planner", "workers", "service") for file in (ROOT / top).rglob("*.py")]


def test_every_file_that_it_names_exists():
    for name in set(re.findall(r"`([\w/]+\.py)`", PAGE)):
        assert any(str(file).endswith(f"/{name}") for file in SOURCE), name


def test_each_answer_is_in_the_file_that_it_gives():
    rows = re.findall(r"^\| .* \| (.*\.py`.*) \| (`.*`) \|$", PAGE.partition("## Packages")[0], re.MULTILINE)
    assert len(rows) > 5
    for files, names in rows:
        text = "".join(
            (ROOT / "planner/shardplan" / f).read_text("utf-8") for f in re.findall(r"`(.*?)`", files)
        )
        for name in re.findall(r"\w+", names):
            assert re.search(rf"^\s*(def |class |){name}[(: ]", text, re.MULTILINE), name
