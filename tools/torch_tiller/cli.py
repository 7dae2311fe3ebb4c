"""The ``torch-tiller`` command."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from .base import Base
from .errors import TillerError
from .series import SOURCE
from .tree import is_tree, list_trees, remove_tree, Tree


def run(arguments: Sequence[str]) -> NoReturn:
    """python ARGS... on the patched torch"""
    arguments = _for_python(arguments)
    environment = Tree.for_environment().environment()
    # Python ignores these two, and a process that replaces it would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def _for_python(arguments: Sequence[str]) -> Sequence[str]:
    """Return the interpreter's arguments, or raise if it would not load the tree with them."""
    if list(arguments[:1]) == ["torchrun"] and not os.path.exists("torchrun"):
        return ["-m", "torch.distributed.run", *arguments[1:]]
    for flag in _interpreter_flags(arguments):
        if flag in "IE":
            raise TillerError(
                f"python -{flag} ignores PYTHONPATH, so it would load stock torch. Drop the flag."
            )
    return arguments


def _interpreter_flags(arguments: Sequence[str]) -> str:
    """The one-letter options that python reads before the script, -c or -m."""
    flags, remaining = "", iter(arguments)
    while option := re.fullmatch(
        r"-([^-cmWX]*)(?:([cmWX])(.*))?", next(remaining, ""), re.DOTALL
    ):
        flags += option[1]
        if option[2] in ("c", "m"):
            break
        if option[2] and not option[3]:
            next(remaining, "")
    return flags


def demo(arguments: Sequence[str]) -> NoReturn:
    """generate tokens with an unmodified model, beside stock's best setting"""
    run([str(SOURCE / "examples" / "generate.py"), *arguments])


def tuning(arguments: Sequence[str]) -> NoReturn:
    """show, export, import or clear the stored tuning results"""
    run(["-m", "torch._inductor.op_tuning", *arguments])


# These hand their arguments on untouched, --help included.
_FORWARDING: list[Callable[[Sequence[str]], NoReturn]] = [run, demo, tuning]


def status(options: argparse.Namespace) -> None:
    """show the base, the series, and whether it is active"""
    from . import switch

    tree = Tree.for_environment()
    series = tree.series
    print(f"base:    torch {tree.base.version} in {tree.base.site}")
    print(
        f"series:  {len(series.patches())} patches, {len(series.files)} files ({series.digest()[:8]})"
    )
    series.changes(tree.base)
    fault = (
        " (damaged; the next run rebuilds it)"
        if tree.path.is_dir()
        else " (not built yet)"
    )
    print(f"tree:    {tree.path}{'' if tree.is_intact() else fault}")
    on_path = next(filter(is_tree, sys.path), None)
    if hook := switch.enabled_by():
        print(f"active:  yes, enabled by {hook}")
    elif on_path is None:
        print(
            "active:  no; start your program with torch-tiller run, or use torch-tiller enable"
        )
    elif Path(on_path) != tree.path:
        print(
            f"active:  no; the path has an outdated tree, {on_path}. Use torch-tiller run"
        )
    else:
        print("active:  yes")


def enable(options: argparse.Namespace) -> None:
    """make import torch in this environment the patched one"""
    from . import switch

    print(f"Enabled by {switch.enable()}")


def disable(options: argparse.Namespace) -> None:
    """undo enable"""
    from . import switch

    switch.disable()
    print("Disabled: import torch is the stock one.")


def trees(options: argparse.Namespace) -> None:
    """list the patched trees in the cache"""
    for path, site, in_use in list_trees():
        if options.prune and not in_use:
            remove_tree(path)
        state = "current" if in_use else "removed" if options.prune else "old"
        print(f"{state:<8} {path}  (from {site})")


def explain(options: argparse.Namespace) -> NoReturn:
    """run a program, and report what its compiles cost and what to change"""
    from . import explain as report

    if not (arguments := options.arguments[options.arguments[:1] == ["--"] :]):
        raise TillerError(
            "explain needs a program, as in: torch-tiller explain serve.py"
        )
    sys.exit(report.explain(_for_python(arguments), options.json, options.html))


def _mark_program(arguments: list[str]) -> list[str]:
    """Put ``--`` after explain's own options, or argparse would refuse python's, such as -m."""
    at = 1
    while at < len(arguments) and re.match(r"--.|-h$", arguments[at]):
        at += 1 if "=" in arguments[at] else 2
    rest = arguments[at:]
    return [*arguments[:at], "--", *rest] if rest and rest[0] != "--" else arguments


def edit(options: argparse.Namespace) -> None:
    """open the series as git commits on the base"""
    from . import editing

    base = Base.find()
    directory = options.directory or editing.default_directory(base)
    editing.edit(base, directory)
    print(
        f"The patches are commits in {directory}. Change them, then run: torch-tiller refresh"
    )


def refresh(options: argparse.Namespace) -> None:
    """write the commits back as patches"""
    from . import editing

    base = Base.find()
    directory = options.directory or editing.default_directory(base)
    print(*editing.refresh(base, directory, options.all), sep="\n")


def port(options: argparse.Namespace) -> None:
    """carry the series to the installed release, and list the hunks that need a person"""
    from . import editing, porting

    base = Base.find()
    directory = options.directory or editing.default_directory(base)
    if not (problems := porting.port(base, directory, options.source)):
        return refresh(options)
    print(*problems, sep="\n")
    raise TillerError(
        f"{len(problems)} hunks need a person. Amend the commits in {directory}, "
        "then run: torch-tiller refresh"
    )


def export(options: argparse.Namespace) -> None:
    """write the series as commits for a PyTorch checkout"""
    from . import exporting

    base = Base.find()
    print(*exporting.export(base, options.directory, options.part), sep="\n")
    pattern = f"{shlex.quote(str(options.directory.absolute()))}/*.patch"
    print(f"In a checkout of PyTorch v{base.release}, run: git am -k {pattern}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-tiller",
        description="Run Python on a torch with the torch-tiller series.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Callable[..., None]) -> argparse.ArgumentParser:
        summary = command.__doc__
        subparser = commands.add_parser(
            command.__name__, help=summary, description=summary
        )
        subparser.set_defaults(command=command)
        return subparser

    for forwarding in _FORWARDING:
        add(forwarding)
    for command in (status, enable, disable):
        add(command)
    add(trees).add_argument(
        "--prune",
        action="store_true",
        help="remove the old ones; stop programs that use them first",
    )
    explaining = add(explain)
    explaining.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the records"
    )
    explaining.add_argument(
        "--html", type=Path, metavar="FILE", help="also write one page"
    )
    explaining.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        help="SCRIPT, -m MODULE or torchrun, with arguments",
    )
    exporting = add(export)
    exporting.add_argument("directory", type=Path, help="a new or empty one")
    exporting.add_argument(
        "--part", help="only this part and what it needs, such as partition-rules"
    )
    porting = add(port)
    porting.add_argument(
        "--from",
        dest="source",
        metavar="RELEASE",
        help="default: the release before this one",
    )
    porting.set_defaults(all=False)
    opening, refreshing = add(edit), add(refresh)
    refreshing.add_argument(
        "--all",
        action="store_true",
        help="repeat changes to a hook's lines on the other releases",
    )
    for maintaining in (opening, refreshing, porting):
        maintaining.add_argument(
            "directory",
            nargs="?",
            type=Path,
            help="default: .tiller/RELEASE in the checkout",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        for command in _FORWARDING:
            if arguments[:1] == [command.__name__]:
                command(arguments[1:])
        if arguments[:1] == ["explain"]:
            arguments = _mark_program(arguments)
        options = _parser().parse_args(arguments)
        options.command(options)
    except (TillerError, OSError) as error:
        print(f"torch-tiller: {error}", file=sys.stderr)
        return 1
    return 0
