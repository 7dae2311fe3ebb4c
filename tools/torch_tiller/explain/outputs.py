"""The files that a report goes to. Only an earlier report is ever overwritten."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..errors import TillerError
from .page import OPENING, TITLE


def for_this_rank(path: Path | None) -> Path | None:
    """Number the file if a launcher has started one ``explain`` for each rank."""
    rank = os.environ.get("RANK", "0")
    if (
        path is None
        or not rank.isdigit()
        or rank == "0"
        or (path.exists() and not path.is_file())
    ):
        return path
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def claim(json_file: Path | None, page_file: Path | None) -> None:
    """Create the files, or raise if one of them holds anything but its own kind of report."""
    for flag, path, is_report in (
        ("--json", json_file, _is_json),
        ("--html", page_file, _is_page),
    ):
        if path and path.is_dir():
            raise TillerError(f"{flag} {path} is a directory. Name a file.")
        if (
            path
            and path.is_file()
            and (content := path.read_bytes())
            and not is_report(content)
        ):
            raise TillerError(
                f"{flag} would overwrite {path}, which is not an earlier report of that kind. "
                f"Name a new file, as in: torch-tiller explain {flag} report.{flag[2:]} serve.py"
            )
    for path in filter(None, (json_file, page_file)):
        path.touch()
    if (
        json_file
        and page_file
        and json_file.is_file()
        and json_file.samefile(page_file)
    ):
        raise TillerError(
            f"--json and --html both name {json_file}. Give each its own file."
        )


def _is_json(content: bytes) -> bool:
    try:
        rows = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(rows, list) and all(
        isinstance(row, dict) and {"kind", "text"} <= row.keys() for row in rows
    )


def _is_page(content: bytes) -> bool:
    return content.startswith(OPENING.encode()) and TITLE.encode() in content
