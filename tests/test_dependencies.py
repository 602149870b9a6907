"""pyproject.toml declares every import, and caps the packages whose private API is used."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
DISTRIBUTIONS = packages_distributions()
PRIVATE_IMPORT = re.compile(r"\._[a-z]|^numba\.core|^llvmlite")


def iter_imports(directory):
    excluded = {"bayestrees", "benchmarks", "docs", "tests", *sys.stdlib_module_names}
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from (name for name in names if name.partition(".")[0] not in excluded)


def get_distribution(name):
    top_level = name.partition(".")[0]
    return canonicalize_name(DISTRIBUTIONS.get(top_level, [top_level])[0])


def get_requirements(*excluded_extras):
    optional = [line for extra in EXTRAS.keys() - excluded_extras for line in EXTRAS[extra]]
    requirements = map(Requirement, PROJECT["dependencies"] + optional)
    return {canonicalize_name(item.name): item.specifier for item in requirements}


@pytest.mark.parametrize(
    ("directory", "excluded_extras"),
    [("bayestrees", ["dev", "bench"]), ("tests", ["bench"]), ("benchmarks", [])],
)
def test_every_imported_package_is_declared(directory, excluded_extras):
    imported = set(map(get_distribution, iter_imports(directory)))
    assert imported - get_requirements(*excluded_extras).keys() == set()


def test_packages_with_private_imports_have_upper_bounds():
    specifiers = get_requirements("dev", "bench")
    names = set(map(get_distribution, filter(PRIVATE_IMPORT.search, iter_imports("bayestrees"))))
    assert "numba" in names
    for name in names:
        assert {"<", "=="} & {specifier.operator for specifier in specifiers[name]}, name
