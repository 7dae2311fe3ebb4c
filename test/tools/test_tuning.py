import os
import sys

import pytest

from torch._inductor.op_tuning import __main__ as command
from torch._inductor.op_tuning.store import results, Store
from torch_tiller.series import SOURCE


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR", str(tmp_path / "store"))
    Store.current().merge(results.load(SOURCE / "test/released/tuning-v1.json"))

    def run(file):
        monkeypatch.setattr(sys, "argv", ["tuning", "export", str(file)])
        return command.main()

    return run


@pytest.mark.parametrize(
    "content", [b"print('my work')\n", b'{"batch": 4}', b"\xff\x00\x80"]
)
def test_export_keeps_a_file_of_another_kind(export, tmp_path, capsys, content):
    (file := tmp_path / "mine").write_bytes(content)
    assert export(file) == 1 and file.read_bytes() == content
    assert "Name a new file" in capsys.readouterr().err


def test_export_keeps_a_pipe(export, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert export(pipe) == 1 and pipe.is_fifo()


def test_export_replaces_an_empty_file_and_its_own_also_through_a_link(
    export, tmp_path
):
    (file := tmp_path / "tuning.json").touch()
    (link := tmp_path / "link").symlink_to(file)
    assert export(file) == export(link) == 0
    assert link.is_symlink() and results.load(file) == Store.current().all()
