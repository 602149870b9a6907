"""Documentation examples run, links resolve, and the reference matches the public API."""

import re
from importlib import import_module
from itertools import chain
from pathlib import Path

import pytest

from docs import make_reference

ROOT = Path(__file__).parents[1]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE_PATTERN.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), namespace)


def parse_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / (path or page.name), anchor) for path, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    for path, anchor in targets:
        assert not anchor or anchor in parse_anchors(path), path.name


def test_readme_lists_every_page():
    listed_pages = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed_pages) == [page.name for page in PAGES[1:]]


def test_reference_is_current():
    text = make_reference.OUTPUT_PATH.read_text(encoding="utf-8")
    assert text == make_reference.build_reference(), "Run `make reference`."


@pytest.mark.parametrize("module_path", make_reference.PUBLIC_NAMES)
def test_public_names_and_members_exist_and_have_docstrings(module_path):
    module = import_module(module_path)
    names = make_reference.PUBLIC_NAMES[module_path].split()
    assert sorted(getattr(module, "__all__", names)) == sorted(names)
    for node in make_reference.get_public_objects(module_path):
        assert hasattr(module, node.name) and node.docstring, node.path
        assert [m.path for m in make_reference.get_public_members(node) if not m.docstring] == []


@pytest.mark.parametrize("module_path", make_reference.PUBLIC_NAMES)
def test_public_callables_document_exactly_their_parameters(module_path):
    nodes = make_reference.get_public_objects(module_path)
    members = chain.from_iterable(map(make_reference.get_public_members, nodes))
    mismatches = {}
    for function in filter(None, map(make_reference.get_function, [*nodes, *members])):
        # A constructor's parameters are documented on the class that defines it.
        node = function.parent if function.name == "__init__" else function
        expected = {parameter.name for parameter in make_reference.get_parameters(function)}
        documented = {
            entry.name.lstrip("*")
            for section in make_reference.parse_docstring(node)
            if section.kind == "parameters"
            for entry in section.value
        }
        if documented != expected:
            mismatches[node.path] = sorted(documented ^ expected)
    assert not mismatches, f"Undocumented or unknown parameters: {mismatches}"


def test_public_members_belong_to_public_classes():
    nodes = chain.from_iterable(map(make_reference.get_public_objects, make_reference.PUBLIC_NAMES))
    class_keys = {key for node in nodes if node.is_class for key in (node.name, node.path)}
    assert make_reference.PUBLIC_MEMBERS.keys() <= class_keys


def test_examples_import_only_public_names():
    public_objects = [
        getattr(import_module(path), name)
        for path, names in make_reference.PUBLIC_NAMES.items()
        for name in names.split()
    ]
    imports = [
        (path, name)
        for page in PAGES
        for path, names in re.findall(r"^from (bayestrees\S*) import (.*)", page.read_text(), re.M)
        for name in names.split(", ")
        if f"{path}.{name}" not in make_reference.PUBLIC_NAMES
    ]
    assert imports
    assert [
        name for path, name in imports if getattr(import_module(path), name) not in public_objects
    ] == []
