"""The manual's links lead somewhere, and the code keeps to CONTRIBUTING.md's limits."""

import ast
import re
from collections import Counter

import pytest
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])
FOLDERS = ("checkpoints", "clients", "configs", "data_prep", "launchers", "pipeline")
SOURCES = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py") if not file.match("build/lib/*/*")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_no_source_file_is_over_250_lines():
    assert not [file for file in SOURCES if len(file.read_text().splitlines()) > 250]


def test_a_class_name_has_one_meaning():
    nodes = [node for file in SOURCES for node in ast.parse(file.read_text()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
