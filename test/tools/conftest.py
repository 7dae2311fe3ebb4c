import base64
import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import torch_tiller


PATCH = """\
Greet loudly

diff --git a/torch/__init__.py b/torch/__init__.py
--- a/torch/__init__.py
+++ b/torch/__init__.py
@@ -1,2 +1,2 @@
-greeting = "hello"
+greeting = "HELLO"
 answer = 42
-- \n"""


@dataclass
class Sandbox:
    """A checkout with a one-patch series, and a Python that has only a toy torch."""

    root: Path

    def __post_init__(self):
        self.site, self.checkout = self.root / "site packages", self.root / "check out"
        self.cache = self.root / "the cache"
        shutil.copytree(
            Path(torch_tiller.__file__).parent, self.checkout / "tools/torch_tiller"
        )
        shutil.rmtree(self.checkout / "tools/torch_tiller/data", ignore_errors=True)
        self.write(self.checkout, {"torch/ours.py": "value = 1\n"})
        lists = {"releases": "9.1.0\n", "features": "greet.patch\n"}
        self.write(self.checkout / "patches", {**lists, "greet.patch": PATCH})

    def write(self, directory, files):
        for path, text in files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(text)

    def install(self, version="9.1.0+cpu", **extra):
        shutil.rmtree(self.site, ignore_errors=True)
        files = {
            "torch/__init__.py": 'greeting = "hello"\nanswer = 42\n',
            "torch/lib/a.so": "x",
        }
        files |= {f"torch/{name}.py": text for name, text in extra.items()}
        digests = {
            path: hashlib.sha256(text.encode()).digest() for path, text in files.items()
        }
        record = "".join(
            f"{path},sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')},\n"
            for path, digest in digests.items()
        )
        metadata = {"RECORD": record, "METADATA": f"Name: torch\nVersion: {version}\n"}
        self.write(self.site, files)
        self.write(self.site / f"torch-{version}.dist-info", metadata)
        return self

    def start(self, *args, **environment):
        path = os.pathsep.join(map(str, [self.site, self.checkout / "tools"]))
        return subprocess.Popen(
            [sys.executable, "-S", "-m", "torch_tiller", *map(str, args)],
            env={
                **os.environ,
                "PYTHONPATH": path,
                "TORCH_TILLER_CACHE": str(self.cache),
            }
            | environment,
            cwd=self.root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *args, **environment):
        process = self.start(*args, **environment)
        out, err = process.communicate(timeout=120)
        return subprocess.CompletedProcess(
            args, process.returncode, out.strip(), err.strip()
        )

    def output(self, *args):
        done = self.run(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def greeting(self):
        return self.output("run", "-c", "import torch; print(torch.greeting)")

    def refusal(self, *args, **environment):
        done = self.run(*args, **environment)
        assert done.returncode == 1
        assert done.stderr.startswith("torch-tiller: ") and "\n" not in done.stderr
        return done.stderr

    def directories_in_cache(self):
        return [path for path in self.cache.glob("*") if path.is_dir()]


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
