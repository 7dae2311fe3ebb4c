"""A tuning result, and the JSON that holds results. The format is in docs/autotuning.md."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

from ..benchmark import Outcome, PASSED
from ..errors import InvalidResults


if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path


FORMAT = "torch-custom-op-tuning"
VERSION = 1
MAX_BYTES = 16 << 20
MAX_NESTING = 16


@dataclass(frozen=True)
class TuningKey:
    """Holds all that a tuning result depends on."""

    op: str
    arguments: str
    timing: str
    device: str
    versions: str
    content: str  # a digest of the op's code, the traced candidates and the options

    @property
    def digest(self) -> str:
        return hashlib.sha256(
            json.dumps(dataclasses.astuple(self)).encode()
        ).hexdigest()[:32]


@dataclass(frozen=True)
class Result:
    key: TuningKey
    winner: str
    candidates: tuple[Outcome, ...]


def dumps(results: Iterable[Result]) -> str:
    entries = [
        {
            "key": result.key.digest,
            **vars(result.key),
            "winner": result.winner,
            "candidates": [vars(outcome) for outcome in result.candidates],
        }
        for result in results
    ]
    document = {"format": FORMAT, "version": VERSION, "results": entries}
    if len(text := json.dumps(document, indent=2)) >= MAX_BYTES:
        text = json.dumps(document, separators=(",", ":"))
    return text + "\n"


def load(path: Path) -> list[Result]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        return _loads(data)
    except InvalidResults as error:
        raise InvalidResults(f"{path}: {error}") from None


def _loads(data: bytes) -> list[Result]:
    if len(data) > MAX_BYTES:
        raise InvalidResults(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
        _check_nesting(text)
        document = json.loads(text)
    except InvalidResults:
        raise
    except ValueError as error:
        raise InvalidResults(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidResults(
            f'it does not say "format": "{FORMAT}", so it holds no tuning results'
        )
    if (version := _field(document, "version", int)) != VERSION:
        raise InvalidResults(
            f"it has format version {version}, and this release reads version {VERSION}. "
            "Upgrade, or export it again from this release"
        )
    return [_result(entry) for entry in _field(document, "results", list)]


def _check_nesting(text: str) -> None:
    """Refuse deep nesting before the parser, which recurses, sees it."""
    depth = 0
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    for token in re.finditer(r'"[^"]*"?|[][{}]', unescaped):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(unescaped[token.start()], 0)
        if depth > MAX_NESTING:
            raise InvalidResults(
                f"it is nested deeper than the limit of {MAX_NESTING} levels"
            )


def _field(entry: object, name: str, *kinds: type) -> Any:
    value = entry.get(name) if isinstance(entry, dict) else ...
    if type(value) not in kinds:
        raise InvalidResults(f'"{name}" is missing or is not a {kinds[0].__name__}')
    return value


def _result(entry: object) -> Result:
    key = TuningKey(
        *(_field(entry, f.name, str) for f in dataclasses.fields(TuningKey))
    )
    candidates = tuple(
        Outcome(
            _field(row, "name", str),
            _field(row, "verdict", str),
            _field(row, "reason", str, type(None)),
            _field(row, "error", float, int, type(None)),
            _field(row, "microseconds", float, int, type(None)),
        )
        for row in _field(entry, "candidates", list)
    )
    winner = _field(entry, "winner", str)
    if _field(entry, "key", str) != key.digest:
        raise InvalidResults(f"the result for {key.op} does not match its key")
    if not any(row.name == winner and row.verdict == PASSED for row in candidates):
        raise InvalidResults(
            f"the winner for {key.op}, {winner!r}, is no candidate that passed"
        )
    return Result(key, winner, candidates)
