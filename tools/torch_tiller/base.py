"""The installed torch, which is only ever read."""

from __future__ import annotations

import base64
import csv
import hashlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .errors import AlteredBase, TorchNotFound


_NATIVE_DIRECTORIES = {"torch/bin", "torch/include", "torch/lib", "torch/share"}


@dataclass(frozen=True)
class Base:
    version: str
    site: Path  # the directory that holds torch/
    distribution: importlib.metadata.Distribution

    @staticmethod
    def find() -> Base:
        # Not find_spec: that finds a checkout's own torch/, or the tree under a nested run.
        try:
            distribution = importlib.metadata.distribution("torch")
        except importlib.metadata.PackageNotFoundError:
            raise TorchNotFound(
                f"torch is not installed for {sys.executable}. Install it with: pip install torch"
            ) from None
        site = Path(str(distribution.locate_file(""))).resolve()
        if not (site / "torch/__init__.py").is_file():
            raise TorchNotFound(
                f"torch {distribution.version} is registered in {site}, but its files are not "
                "there. The series needs a torch wheel, not a source checkout."
            )
        return Base(distribution.version, site, distribution)

    @property
    def release(self) -> str:
        """The CPU and CUDA wheels of one version are the same base."""
        return self.version.partition("+")[0]

    def walk(self, directory: str = "torch") -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Files and native directories, without bytecode, by their path from ``site``."""
        with os.scandir(self.site / directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            path = f"{directory}/{entry.name}"
            if not entry.is_dir() or path in _NATIVE_DIRECTORIES:
                yield path, entry
            elif entry.name != "__pycache__":
                yield from self.walk(path)

    @cached_property
    def stats(self) -> dict[str, os.stat_result]:
        return {path: entry.stat() for path, entry in self.walk() if entry.is_file()}

    def stamp(self) -> str:
        """Identify the installation. Times are left out, since image layers round or reset them."""
        sizes = [(path, stat.st_size) for path, stat in self.stats.items()]
        return repr((self.version, str(self.site), sizes))

    def read_unaltered(self, path: str) -> bytes:
        try:
            content = (self.site / path).read_bytes()
        except OSError as error:
            raise self.altered(f"{path} cannot be read ({error.strerror})") from None
        algorithm, _, expected = self.recorded_hashes.get(path, "").partition("=")
        if expected:
            digest = hashlib.new(algorithm, content).digest()
            if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != expected:
                raise self.altered(
                    f"{self.site / path} was changed after it was installed"
                )
        return content

    def altered(self, cause: str) -> AlteredBase:
        return AlteredBase(
            f"{cause}. The series needs torch as released. Restore it with: "
            f"pip install --force-reinstall --no-deps torch=={self.version}"
        )

    @cached_property
    def recorded_hashes(self) -> dict[str, str]:
        record = self.distribution.read_text("RECORD") or ""
        return {
            row[0]: row[1] for row in csv.reader(record.splitlines()) if len(row) > 1
        }
