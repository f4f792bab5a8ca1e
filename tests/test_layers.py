"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import optreg

ROOT = Path(optreg.__file__).parent
LAYERS = [
    {"_core", "exceptions"},
    {"_utils"},
    {"results"},
    {"data"},
    {"io"},
    {"design"},
    {"models", "validation"},
    {"estimators"},
    {"selection", "diagnostics", "implicit", "normalized"},
    {"adaptive"},
    {"reports", "serialization"},
    {"scenarios"},
    {"cli", "sklearn"},
    {"__main__"},
]


def build_import_graph():
    """Every import counts, also within a function and under TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
    }
    del paths["__init__"]
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "optreg":
                for alias in node.names:
                    name = f"{node.module}.{alias.name}".removeprefix("optreg.")
                    graph[module].add(name if name in paths else name.rpartition(".")[0] or name)
    return graph


def test_packages_import_only_from_lower_layers():
    heights = {name: height for height, names in enumerate(LAYERS) for name in names}
    edges = {
        (module.partition(".")[0], imported.partition(".")[0])
        for module, imports in build_import_graph().items()
        for imported in imports
    }
    assert [(a, b) for a, b in edges if a != b and heights[b] >= heights[a]] == []


def test_modules_have_no_import_cycle():
    graph = build_import_graph()
    assert set(TopologicalSorter(graph).static_order()) >= set(graph)
