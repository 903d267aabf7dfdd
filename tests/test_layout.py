"""The shape of the source tree. The direction of imports between folders is in pyproject.toml."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "dsv4_jax", "pallas_kernels", "serving"
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in PACKAGES
    for file in (ROOT / package).rglob("*.py")
}
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def imported_by(module):
    """Includes imports inside functions, and those for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in members)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_files_import_each_other_in_a_circle():
    graph = {module: set(imported_by(module)) & MODULES.keys() - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_folder_has_more_than_16_modules():
    counts = Counter(file.parent for file in MODULES.values() if file.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(folder, link, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_names_only_pages_headings_and_modules_that_exist(page):
    links = re.findall(r"\]\((?!\w+://)([^)]+)\)", prose(page))
    assert [link for link in links if not exists(page.parent, link, page)] == []
    files = [
        file.as_posix()
        for folder in (*PACKAGES, "scripts", "tests")
        for file in (ROOT / folder).rglob("*.py")
    ]
    paths = re.findall(r"`(\w+(?:/\w+)+\.py)`", prose(page))
    assert [path for path in paths if not any(file.endswith(f"/{path}") for file in files)] == []


def test_the_source_names_only_pages_and_headings_that_exist():
    source = "".join(file.read_text() for file in MODULES.values())
    links = re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", source)
    assert links
    assert [link for link in links if not exists(ROOT, link)] == []
