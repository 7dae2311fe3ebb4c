"""git, for the commands that maintain the series. Running a program needs none."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .errors import TillerError


# Neither the user's settings nor an enclosing repository may change what we write.
_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "torch-tiller",
    "GIT_AUTHOR_EMAIL": "torch-tiller@localhost",
    "GIT_COMMITTER_NAME": "torch-tiller",
    "GIT_COMMITTER_EMAIL": "torch-tiller@localhost",
}


@dataclass(frozen=True)
class Repository:
    path: Path

    def run(self, *args: str, stdin: bytes = b"") -> bytes:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
        try:
            done = subprocess.run(
                ["git", "-C", str(self.path), *args],
                input=stdin,
                capture_output=True,
                env=environment | _ENVIRONMENT,
            )
        except FileNotFoundError:
            raise TillerError(
                "this command needs git. Install it and try again."
            ) from None
        if done.returncode:
            output = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise TillerError(f"git {args[0]} failed in {self.path}: {output}")
        return done.stdout

    def text(self, *args: str) -> str:
        return self.run(*args).decode().strip()

    def read(self, path: str) -> bytes:
        return (self.path / path).read_bytes()

    def commit(self, files: dict[str, bytes], message: str) -> None:
        for path, content in files.items():
            (self.path / path).parent.mkdir(parents=True, exist_ok=True)
            (self.path / path).write_bytes(content)
        self.run("add", "--all")
        options = "--quiet", "--allow-empty", "--cleanup=whitespace", "--file=-"
        self.run("commit", *options, stdin=message.encode())
