"""Resolves each name that our modules import or read from torch, on the patched torch in use.

Code for the GPU never runs in CI, so nothing else would notice that one of its names has moved.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


ROOT = Path(__file__).resolve().parents[1]
Scope = dict[str, object]


def member(owner: object, name: str) -> object:
    if (
        isinstance(owner, ModuleType)
        and hasattr(owner, "__path__")
        and not hasattr(owner, name)
    ):
        return importlib.import_module(f"{owner.__name__}.{name}")
    return getattr(owner, name)


def resolve(node: ast.expr, scope: Scope) -> object:
    """Return None for what is not known before the code runs."""
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, scope)
        is_static = isinstance(owner, (ModuleType, type))
        is_operator = type(owner).__module__ == "torch._ops"
        return member(owner, node.attr) if is_static or is_operator else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def missing(node: ast.AST, module: ModuleType, scope: Scope) -> Iterator[str]:
    children = list(ast.iter_child_nodes(node))
    try:
        if isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            if (
                name := importlib.util.resolve_name(name, module.__package__)
            ).startswith("torch"):
                source = importlib.import_module(name)
                scope |= {
                    x.asname or x.name: member(source, x.name) for x in node.names
                }
        elif isinstance(node, ast.Import):
            for alias in (x for x in node.names if x.name.partition(".")[0] == "torch"):
                imported = importlib.import_module(alias.name)
                scope[alias.asname or "torch"] = (
                    imported if alias.asname else sys.modules["torch"]
                )
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            resolve(node, scope)
    except (ImportError, AttributeError) as error:
        yield f"{module.__name__}:{node.lineno}: {error}"
        return
    if isinstance(node, (ast.FunctionDef, ast.Lambda)):
        stores = (
            x for x in ast.walk(node) if isinstance(getattr(x, "ctx", None), ast.Store)
        )
        own = {getattr(x, "id", None) for x in stores}
        own |= {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
        scope = {name: value for name, value in scope.items() if name not in own}
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        yield from missing(node.value, module, scope)
        if ast.unparse(node.value).startswith("torch.ops."):
            scope[node.targets[0].id] = vars(module).get(node.targets[0].id)
        return
    elif isinstance(node, ast.If) and ast.unparse(node.test).startswith(
        ("_RELEASE", "TYPE_CH")
    ):
        children = (
            node.body if eval(ast.unparse(node.test), vars(module)) else node.orelse
        )
    for child in children:
        if child not in (
            getattr(node, "annotation", None),
            getattr(node, "returns", None),
        ):
            yield from missing(child, module, scope)


def main() -> None:
    import torch._inductor.compile_fx

    paths = [x for x in sorted(ROOT.glob("torch/**/*.py")) if x.stem != "__main__"]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    modules = [
        importlib.import_module(name.removesuffix(".__init__")) for name in names
    ]
    faults = [
        fault
        for path, module in zip(paths, modules, strict=True)
        for fault in missing(ast.parse(path.read_text()), module, {})
    ]
    print(
        *faults,
        f"{len(faults)} names are missing on torch {torch.__version__}",
        sep="\n",
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
