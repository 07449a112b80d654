"""Rules for the Python source that docs/architecture.md states."""

import ast
import graphlib
import re
from pathlib import Path

import torch_ext

ROOT = Path(torch_ext.__file__).parent
SOURCES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
# Each may import those before it.
PACKAGES = ["_fx", "_ir", "_lowering", "_passes", "_quantization", "_runtime", "_legacy"]


def imports(name):
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def our_imports(name):
    paths = [path.removeprefix("torch_ext.") for path in imports(name) if path.startswith("torch_ext.")]
    return {each for path in paths for each in (path, path.rpartition(".")[0]) if each in SOURCES}


def test_no_modules_import_each_other_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter({name: our_imports(name) for name in SOURCES}).static_order())) > 50


def test_imports_between_packages_point_one_way():
    for name in SOURCES:
        package, used = name.partition(".")[0], {other.partition(".")[0] for other in our_imports(name)}
        if package in PACKAGES or package == "_frontend":
            later = PACKAGES[1:] if package == "_frontend" else PACKAGES[PACKAGES.index(package) + 1 :]
            assert used.isdisjoint(later), name


def test_private_modules_of_pytorch_are_named_in_one_place():
    for name, path in SOURCES.items():
        private = [each for each in imports(name) if re.match(r"torch(\.\w+)*\._", each)]
        private += re.findall(r"\btorch(?:\.(?!ops\b)\w+)*\._(?!_)\w+", path.read_text())
        assert not private or name == "_torch_compat", (name, private)
