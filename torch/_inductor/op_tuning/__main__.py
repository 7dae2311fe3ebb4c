"""Shows, exports, imports and clears the stored results of custom-op autotuning."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import torch
from torch.utils._ordered_set import OrderedSet

from .. import decisions
from .errors import InvalidResults
from .store import device_name, results, Store, versions


def _devices() -> dict[str, str]:
    """Return the type of each device on this machine, by its name."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    others = (
        [torch.device(accelerator.type, i) for i in range(count)] if accelerator else []
    )
    return {
        device_name(device): device.type for device in [torch.device("cpu"), *others]
    }


def show(store: Store, options: argparse.Namespace) -> None:
    stored = store.all()
    for result in stored:
        key = result.key
        title = f"{key.op}({key.arguments})"
        where = f"{key.timing} on {key.device}; {key.versions}"
        rows = decisions.candidate_rows(
            [vars(row) for row in result.candidates], result.winner
        )
        print("\n  ".join([title, where, *rows]))
    print(f"{len(stored)} results in {store.directory}")


def export(store: Store, options: argparse.Namespace) -> None:
    chosen = [result for result in store.all() if options.device in result.key.device]
    if not chosen:
        raise InvalidResults(
            f"{store.directory} has no results to export. Run your program once to tune it."
        )
    if len(text := results.dumps(chosen)) > results.MAX_BYTES:
        raise InvalidResults(
            f"the results take more than the {results.MAX_BYTES >> 20} MiB that import reads. "
            f"Export one device's with --device, or copy {store.directory} itself."
        )
    _check_replaceable(options.file)
    target = options.file.resolve()
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(target)
    print(f"Exported {len(chosen)} results to {options.file}")


def _check_replaceable(file: Path) -> None:
    """Raise unless the file is new, empty or an earlier export."""
    if file.exists() and not file.is_file():
        what = "a directory" if file.is_dir() else "not a regular file"
        raise InvalidResults(f"{file} is {what}. Name a file, such as tuning.json.")
    if file.exists() and file.stat().st_size:
        try:
            results.load(file)
        except InvalidResults as error:
            raise InvalidResults(
                f"{error}. Only an earlier export is overwritten. Name a new file, or delete it."
            ) from None


def import_(store: Store, options: argparse.Namespace) -> None:
    imported, devices = results.load(options.file), _devices()
    foreign = sorted(
        OrderedSet(result.key.device for result in imported) - devices.keys()
    )
    if foreign and all(result.key.device in foreign for result in imported):
        raise InvalidResults(
            f"{options.file} was tuned on {' and '.join(foreign)}, but this machine has "
            f"{' and '.join(devices)}. Tune on this kind of device. Nothing was imported."
        )
    changed = store.merge(imported)
    print(
        f"Imported {len(imported)} results, {changed} of them new, into {store.directory}"
    )
    unused = OrderedSet(
        result.key.versions
        for result in imported
        if result.key.device in devices
        and result.key.versions != versions(devices[result.key.device])
    )
    for other in sorted(unused):
        print(
            f"Those from {other} are kept, but only used with those versions.",
            file=sys.stderr,
        )
    for other in foreign:
        print(
            f"Those from {other} are kept, but only used on that device.",
            file=sys.stderr,
        )


def clear(store: Store, options: argparse.Namespace) -> None:
    print(f"Removed {store.clear()} results from {store.directory}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="tuning", description=__doc__)
    commands = parser.add_subparsers(
        required=True, metavar="show | export | import | clear"
    )
    for command in (show, export, import_, clear):
        subparser = commands.add_parser(command.__name__.rstrip("_"))
        subparser.set_defaults(command=command)
        if command in (export, import_):
            subparser.add_argument("file", type=Path)
        if command is export:
            subparser.add_argument(
                "--device", default="", help="only devices with this in the name"
            )
    options = parser.parse_args()
    try:
        options.command(Store.current(), options)
    except (InvalidResults, OSError) as error:
        print(f"tuning: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
