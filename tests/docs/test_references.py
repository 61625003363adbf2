"""What the pages point to exists, and what users can call is in the pages."""

import re

import typer

import shardplan
from shardplan_service.cli.main import make_app
from tests.models import ROOT

PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in PAGES if page.name != "README.md")


def test_the_python_page_lists_the_public_names():
    cells = re.findall(r"^\| (`.*?) \|", PAGES[ROOT / "docs" / "python.md"], re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(shardplan.__all__)


def test_the_pages_name_every_command_and_option():
    text = "\n".join(PAGES.values()).replace("./run ", "shardplan ")
    words = set(re.findall(r"[\w-]+", text))
    for name, command in typer.main.get_command(make_app([])).commands.items():
        assert f"shardplan {name}" in text
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                assert words & {*option.opts, *option.secondary_opts}, f"{name} {option.opts}"
