"""Where things may be imported from."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from mindiesd import _torch, ops

from .helpers import ROOT

PACKAGE = ROOT / "mindiesd"


def files_that_match(pattern):
    return {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}


def test_private_names_of_torch_have_one_home():
    assert files_that_match(r"\btorch(\.\w+)*\._[a-zA-Z]|\._schema\b") == {"_torch.py"}


def test_nothing_asks_the_function_that_older_compilers_take_for_true():
    assert not files_that_match(r"compiler\.is_exporting")


def test_ops_holds_only_the_public_wrappers():
    for path in (PACKAGE / "ops").glob("*.py"):
        body = ast.parse(path.read_text()).body
        defined = {node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
        assert {name for name in defined if name[0] != "_"} <= set(ops.__all__)
        assert not [node for node in body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_import_cycle():
    """Imports within functions and those for the type checker count too."""
    modules = {module_name(path): path for path in PACKAGE.rglob("*.py") if "source" not in path.parts}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), module_name(path.parent / "__init__.py"))
                graph[name] |= {full if (full := f"{source}.{x.name}") in modules else source for x in node.names}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)


@pytest.mark.parametrize("name", _torch.PRIVATE_NAMES)
def test_this_torch_has_the_private_name(name):
    assert getattr(_torch, name) is not None
