"""A package imports only from earlier layers, and heavy libraries load only when used."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import bayestrees

ROOT = Path(bayestrees.__file__).parent
LAYER_NAMES = [
    "errors kernels", "data", "validation", "classic terms", "gate families", "mcmc",
    "selection pgbart", "bart", "pymc explain storage", "review", "comparison", "report", "service",
    "cli",
]  # fmt: skip
LAYERS = {name: index for index, names in enumerate(LAYER_NAMES) for name in names.split()}
# The `save` methods of public objects.
EXEMPT_IMPORTS = {
    ("bart/estimators.py", "storage"),
    ("gate/gate.py", "storage"),
    ("comparison/result.py", "report"),
}
TREES = {path: ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("*/__init__.py"))
NUMERIC = {"numpy", "pandas", "pyarrow", "scipy", "sklearn", "numba", "matplotlib", "pymc"}


def list_imports(path):
    """Dotted names within the package, from imports at any depth of the file."""
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        parts = (name.split(".")[1:] for name in names if name.startswith("bayestrees."))
        yield from (name for name in parts if name != ["__version__"])


def find_module(parts):
    """The file of the module that a dotted name refers to, or that defines it."""
    path = ROOT.joinpath(*parts)
    files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file in TREES]
    return files[0] if files else find_module(parts[:-1])


@pytest.mark.parametrize("package", PACKAGES)
def test_package_imports_only_from_earlier_layers(package):
    upward_imports = {
        (path.relative_to(ROOT).as_posix(), layer)
        for path in (ROOT / package).rglob("*.py")
        for layer, *_ in list_imports(path)
        if layer != package and LAYERS.get(layer, len(LAYERS)) >= LAYERS[package]
    }
    assert upward_imports <= EXEMPT_IMPORTS


def test_no_module_is_imported_by_a_string():
    """Such an import would be invisible to the test of layers."""
    sources = {path: path.read_text(encoding="utf-8") for path in TREES}
    assert [path for path, source in sources.items() if "import_module(" in source] == []


def test_imports_are_acyclic():
    graph = {path: set(map(find_module, list_imports(path))) for path in TREES}
    assert ROOT / "storage/model.py" in graph[ROOT / "gate/gate.py"]  # a lazy import
    TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


def test_class_names_are_unique():
    modules = defaultdict(list)
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules[node.name].append(path.relative_to(ROOT).as_posix())
    assert "ReviewGate" in modules
    assert {name: paths for name, paths in modules.items() if len(paths) > 1} == {}


def list_loaded_libraries(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    timings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in timings.splitlines()}


@pytest.mark.parametrize("command", [[], ["compare"], ["fit"], ["predict"]])
def test_help_imports_no_numeric_library(command):
    libraries = list_loaded_libraries("-m", "bayestrees", *command, "--help")
    assert "rich_click" in libraries
    assert not libraries & NUMERIC


@pytest.mark.slow
def test_public_names_load_neither_pymc_nor_matplotlib():
    libraries = list_loaded_libraries("-c", "from bayestrees import *")
    assert "sklearn" in libraries
    assert not libraries & {"pymc", "matplotlib"}
