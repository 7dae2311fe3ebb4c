"""Our modules import one way, and the manual lists what the code refuses."""

import ast
import graphlib
import importlib.util
import re

import pytest

from torch._higher_order_ops.regions.refusals import Refusal
from torch_tiller.series import SOURCE


ANALYSIS, KEYS, DECISIONS = (
    "fx._analysis",
    "compiler._cache_keys",
    "_inductor.decisions",
)
SHARED = "_higher_order_ops.regions"
FIRST_FOUR = ANALYSIS, KEYS, DECISIONS, SHARED
# Each package with those that it may import, and so whatever they may. See docs/architecture.md.
MAY_IMPORT = {
    ANALYSIS: (),
    KEYS: (ANALYSIS,),
    DECISIONS: (),
    SHARED: (ANALYSIS,),
    "_dynamo.regions": FIRST_FOUR,
    "_functorch._aot_autograd.regions": (
        *FIRST_FOUR,
        "_functorch._aot_autograd.random_ops",
    ),
    "_inductor.regions": FIRST_FOUR,
    "_dynamo.graph_passes": ("_dynamo.regions", "_inductor.controls"),
    "_dynamo.settled_guards": (),
    "_inductor.memory_trace": (ANALYSIS,),
    "_functorch._aot_autograd.memory_limit": (
        "_functorch._aot_autograd.regions",
        "_inductor.memory_trace",
    ),
    "_dynamo.memory_limit": (
        "_dynamo.regions",
        "_functorch._aot_autograd.memory_limit",
    ),
    "_dynamo.stored_frames": ("_dynamo.memory_limit", "_inductor.controls"),
    "_dynamo.run_times": (DECISIONS,),
    "_inductor.cudagraph_partition": FIRST_FOUR,
    "_inductor.op_tuning": (KEYS, DECISIONS),
    "_inductor.fusion": (
        "_inductor.op_tuning",
        "_inductor.cudagraph_partition",
        "_inductor.regions",
    ),
    "_inductor.kernel.fused": ("_inductor.fusion",),
}
# Any module may import these, which import at most each other.
LEAVES = "_inductor.compat", "_library.python_kernels", "utils._inductor_settings"
LEAVES += ("_inductor.runtime.graph_capture",)
MAY_IMPORT |= dict.fromkeys(LEAVES, ())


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


def row_of(module):
    return next(
        (row for row in MAY_IMPORT if f"{module}.".startswith(f"torch.{row}.")),
        module.removeprefix("torch."),
    )


def allowed(row):
    return {row, *LEAVES}.union(*map(allowed, MAY_IMPORT.get(row, ())))


def wrong_way(graph):
    return [
        (name, used)
        for name in graph
        for used in graph[name]
        if row_of(name) in MAY_IMPORT and row_of(used) not in allowed(row_of(name))
    ]


def test_imports_have_no_cycle_and_follow_the_table():
    graph = import_graph(SOURCE)
    graphlib.TopologicalSorter(graph).prepare()
    assert f"torch.{SHARED}.info" in graph["torch._dynamo.regions.call"]
    assert not wrong_way(graph)
    assert MAY_IMPORT.keys() <= set(map(row_of, graph))
    page = (SOURCE / "docs/architecture.md").read_text()
    assert [row for row in MAY_IMPORT if f"`{row.replace('.', '/')}" not in page] == []


def test_source_neither_mocks_nor_hides_its_own_errors():
    faults = []
    for path in SOURCE.glob("torch/**/*.py"):
        text = "" if "testing" in path.parts else path.read_text()
        faults += re.findall(r"unittest|suppress\(Exception", text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ExceptHandler) and (
                not node.type or "Exception" in ast.unparse(node.type).split()
            ):
                if not re.search(
                    r"report_if_internal|internal_error|raise .* from error",
                    ast.unparse(node),
                ):
                    faults.append(f"{path}:{node.lineno}")
    assert not faults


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
