"""The ``torch-tiller`` command."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from .base import Base
from .errors import TillerError
from .series import SOURCE
from .tree import Tree, is_tree


def run(arguments: Sequence[str]) -> NoReturn:
    """python ARGS... on the patched torch"""
    for flag in _interpreter_flags(arguments):
        if flag in "IE":
            raise TillerError(
                f"python -{flag} ignores PYTHONPATH, so it would load stock torch. Drop the flag."
            )
    environment = Tree.for_environment().environment()
    # Python ignores these two, and a process that replaces it would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def _interpreter_flags(arguments: Sequence[str]) -> str:
    """The one-letter options that python reads before the script, -c or -m."""
    flags, remaining = "", iter(arguments)
    while option := re.fullmatch(r"-([^-cmWX]*)(?:([cmWX])(.*))?", next(remaining, ""), re.DOTALL):
        flags += option[1]
        if option[2] in ("c", "m"):
            break
        if option[2] and not option[3]:
            next(remaining, "")
    return flags


def demo(arguments: Sequence[str]) -> NoReturn:
    """generate tokens from a Llama with all three controls"""
    run([str(SOURCE / "examples" / "llama" / "demo.py"), *arguments])


def tuning(arguments: Sequence[str]) -> NoReturn:
    """show, export, import or clear the stored tuning results"""
    run(["-m", "torch._inductor.op_tuning", *arguments])


# These hand their arguments on untouched, --help included.
_FORWARDING: list[Callable[[Sequence[str]], NoReturn]] = [run, demo, tuning]


def status(options: argparse.Namespace) -> None:
    """show the base, the series, and whether it is active"""
    tree = Tree.for_environment()
    series = tree.series
    print(f"base:    torch {tree.base.version} in {tree.base.site}")
    print(
        f"series:  {len(series.texts)} patches, {len(series.files)} files ({series.digest()[:8]})"
    )
    series.changes(tree.base)
    print(f"tree:    {tree.path}{'' if is_tree(tree.path) else ' (not built yet)'}")
    on_path = next(filter(is_tree, sys.path), None)
    if on_path is None:
        print("active:  no; start your program with torch-tiller run")
    elif Path(on_path) != tree.path:
        print(f"active:  no; the path has an outdated tree, {on_path}. Use torch-tiller run")
    else:
        print("active:  yes")


def edit(options: argparse.Namespace) -> None:
    """open the series as git commits on the base"""
    from . import editing

    base = Base.find()
    directory = options.directory or editing.default_directory(base)
    editing.edit(base, directory)
    print(f"The patches are commits in {directory}. Change them, then run: torch-tiller refresh")


def refresh(options: argparse.Namespace) -> None:
    """write the commits back as patches"""
    from . import editing

    base = Base.find()
    names = editing.refresh(base, options.directory or editing.default_directory(base))
    print(f"Wrote the {len(names)} patches of torch {base.release}.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-tiller", description="Run Python on a torch with the torch-tiller series."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Callable[..., None]) -> argparse.ArgumentParser:
        summary = command.__doc__
        subparser = commands.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    for forwarding in _FORWARDING:
        add(forwarding)
    add(status)
    for command in (edit, refresh):
        add(command).add_argument(
            "directory", nargs="?", type=Path, help="default: .tiller/RELEASE in the checkout"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        for command in _FORWARDING:
            if arguments[:1] == [command.__name__]:
                command(arguments[1:])
        options = _parser().parse_args(arguments)
        options.command(options)
    except (TillerError, OSError) as error:
        print(f"torch-tiller: {error}", file=sys.stderr)
        return 1
    return 0
