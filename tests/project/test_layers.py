"""Imports point down the list of layers and form no cycle, wherever in a file they stand."""

import ast
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "transforms"
LAYERS = [
    *(f"lowmem_app.{name}" for name in ("server", "app", "conf", "pages", "routes", "tasks", "datastore", "utils")),
    *(
        f"lowmem.{name}"
        for name in (
            *("__main__", "cli", "selftest", "doctor"),
            *("monai_api", "archive", "review", "batch", "training", "autoconfig", "evaluation", "reporting"),
            *("optimization", "data", "inference", "dicom_output", "postprocessing"),
            *("sliding_window", "memory", "models", "networks"),
            *("preprocessing", "cache", "volumes", "devices", "settings", "utils", "errors", "compat"),
        )
    ),
]


def module_name(file, root):
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


@cache
def import_graph(root):
    """Give each module under `root` the modules that it imports. `lowmem` itself only hands on public names."""
    files = {module_name(file, root): file for file in root.rglob("*.py")}
    graph = {}
    for module, file in files.items():
        graph[module] = set()
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
                home = ".".join([*base, *filter(None, [node.module])])
                graph[module] |= {name if (name := f"{home}.{each.name}") in files else home for each in node.names}
    return {module: imports for module, imports in graph.items() if module not in ("lowmem", "lowmem_app")}


def depth(module):
    """A package that `LAYERS` lacks is an error. The public names count as the highest layer that has one."""
    module = "lowmem.monai_api" if module == "lowmem" else module
    return LAYERS.index(".".join(module.split(".")[:2]))


def upward_imports(graph):
    edges = [(module, other) for module, imports in graph.items() for other in imports if other.startswith("lowmem")]
    return [(module, other) for module, other in edges if depth(other) < depth(module)]


@pytest.mark.slow
def test_imports_point_down():
    assert upward_imports(import_graph(SOURCE)) == []


def test_no_modules_import_each_other():
    graph = import_graph(SOURCE)
    assert set(graph) <= set(TopologicalSorter(graph).static_order())


def test_faults_inside_functions_are_seen(tmp_path):
    for name, code in {"cache/a": "from ..volumes import b", "volumes/b": "def f():\n import lowmem.cache.a"}.items():
        (file := tmp_path / "lowmem" / f"{name}.py").parent.mkdir(parents=True)
        file.write_text(code, encoding="utf-8")
    graph = import_graph(tmp_path)
    assert upward_imports(graph) == [("lowmem.volumes.b", "lowmem.cache.a")]
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


@pytest.mark.slow
def test_only_the_app_imports_monai_label():
    graph = import_graph(SOURCE)
    users = {module for module, imports in graph.items() if any(other.startswith("monailabel") for other in imports)}
    assert {module.partition(".")[0] for module in users} == {"lowmem_app"}


def test_no_former_module_is_imported():
    graph = import_graph(SOURCE)
    ours = {other for imports in graph.values() for other in imports if other.startswith("lowmem")}
    assert ours - set(graph) <= {"lowmem"}


@pytest.mark.slow
def test_the_sliding_window_cannot_ask_which_mode_is_on():
    """A model family brings its own grid, window plan, predictor or decoder, and adds no branch to these packages."""
    graph, packages = import_graph(SOURCE), ("lowmem.sliding_window.", "lowmem.postprocessing.")
    imports = {other for module, imports in graph.items() if module.startswith(packages) for other in imports}
    assert imports
    assert not {other for other in imports if other.startswith(("lowmem.settings", "lowmem.models"))}
