"""Runs a program, and reports what its compiles cost and what they decided.

``program`` collects the records of decisions, ``groups`` joins those that repeat, ``times`` and
``findings`` pick what is worth changing, and ``text`` and ``page`` show both.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from . import outputs
from .page import as_page
from .program import observe
from .text import as_text


def explain(
    arguments: Sequence[str], json_file: Path | None, page_file: Path | None
) -> int:
    """Report on ``python ARGUMENTS...``, and return its exit status."""
    json_file, page_file = (
        outputs.for_this_rank(json_file),
        outputs.for_this_rank(page_file),
    )
    outputs.claim(json_file, page_file)  # fails now rather than after the run
    run = observe(arguments)
    try:
        outputs.claim(json_file, page_file)  # the program may have written to them
        if json_file:
            json_file.write_text(json.dumps(run.records, indent=2) + "\n")
        if page_file:
            page = as_page(run.records, run.seconds)
            page_file.write_text(page, encoding="utf-8", errors="backslashreplace")
    finally:
        print(as_text(run.records, run.seconds))
    return run.status
