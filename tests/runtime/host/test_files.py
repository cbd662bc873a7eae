import signal
import subprocess
import sys

import pytest

from hcedge.errors import HcedgeError
from hcedge.host.files import whole_file, write_whole
from hcedge.host.staging import staged_folder

KILLED = """
import os, pathlib, sys
from hcedge.host.files import whole_file
from hcedge.host.staging import staged_folder
folder = pathlib.Path(sys.argv[1])
with whole_file(folder / "a[1].html"), staged_folder(folder / "model", marker="index", overwrite=True) as stage:
    (stage / "index").write_text("half")
    os.kill(os.getpid(), 9)
"""


def write_folder(destination, text, overwrite=True):
    with staged_folder(destination, marker="index", overwrite=overwrite) as stage:
        (stage / "index").write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_run_clears_what_a_killed_one_left(tmp_path):
    (tmp_path / ".model.notes.partial").touch()
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*.partial"))) == 3
    write_whole(tmp_path / "a[1].html", b"page")
    write_folder(tmp_path / "model", "whole")
    assert names(tmp_path) == [".model.notes.partial", "a[1].html", "model"]


def test_a_run_that_is_still_going_keeps_its_work(tmp_path):
    with (
        whole_file(tmp_path / "page") as file,
        staged_folder(tmp_path / "model", marker="index", overwrite=True) as stage,
    ):
        file.write(b"slow")
        (stage / "index").write_text("slow")
        write_whole(tmp_path / "page", b"quick")
        write_folder(tmp_path / "model", "quick")
    assert (tmp_path / "page").read_text() == (tmp_path / "model/index").read_text() == "slow"
    assert names(tmp_path) == ["model", "page"]


def test_a_folder_that_was_set_aside_when_a_run_was_killed_comes_back(tmp_path):
    write_folder(tmp_path / ".model.0123abcd.earlier", "earlier")
    write_folder(tmp_path / ".model.0123abcd.partial", "new")
    with pytest.raises(HcedgeError, match="--overwrite"):
        write_folder(tmp_path / "model", "newer", overwrite=False)
    assert (names(tmp_path), (tmp_path / "model/index").read_text()) == (["model"], "earlier")
