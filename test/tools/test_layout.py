"""Our modules import one way, and the manual lists what the code refuses."""

import ast
import graphlib
import importlib.util
import re

import pytest

from torch._higher_order_ops.regions.refusals import Refusal
from torch_tiller.series import SOURCE


SHARED = "torch._higher_order_ops.regions"
STAGES = (
    "torch._dynamo.regions",
    "torch._functorch._aot_autograd.regions",
    "torch._inductor.regions",
)


def imports(node, package):
    """Yield what the code may import when it runs, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name(
            "." * node.level + (node.module or ""), package
        )
        yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, package)


def import_graph(root):
    found = {}
    for path in root.glob("torch/**/*.py"):
        *package, stem = path.relative_to(root).with_suffix("").parts
        name = ".".join(package if stem == "__init__" else [*package, stem])
        found[name] = set(imports(ast.parse(path.read_text()), ".".join(package)))
    # A module that imports a sibling through its package does not depend on the package's code.
    return {
        name: {
            other
            for other in used & found.keys()
            if not f"{name}.".startswith(f"{other}.")
        }
        for name, used in found.items()
    }


def wrong_way(graph):
    return [
        (name, used)
        for name in graph
        for used in graph[name]
        if name.startswith((SHARED, *STAGES))
        if any(
            used.startswith(stage) and not name.startswith(stage) for stage in STAGES
        )
        or (name.startswith(SHARED) and not used.startswith(SHARED))
    ]


def test_imports_have_no_cycle_and_no_stage_imports_another():
    graph = import_graph(SOURCE)
    graphlib.TopologicalSorter(graph).prepare()
    assert f"{SHARED}.info" in graph["torch._dynamo.regions.call"] and not wrong_way(
        graph
    )


def test_the_check_sees_an_import_inside_a_function(tmp_path):
    for name, source in {
        "_dynamo/regions/a.py": "import torch._inductor.regions.b",
        "_inductor/regions/b.py": "def f():\n    from ..._dynamo.regions import a",
    }.items():
        (tmp_path / "torch" / name).parent.mkdir(parents=True)
        (tmp_path / "torch" / name).write_text(source)
    graph = import_graph(tmp_path)
    assert len(wrong_way(graph)) == 2
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_the_manual_lists_each_refusal_with_its_fix():
    page = (SOURCE / "docs/regions.md").read_text().replace("`", "")
    table = page.partition("| Inlined, because | To keep it |\n|---|---|\n")[
        2
    ].partition("\n\n")[0]
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \|$", table)
    assert rows == [(refusal.cause.format("..."), refusal.fix) for refusal in Refusal]
