"""Running a released version's own code, which is taken from git."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BUILD_TINY = """
import pathlib, sys, pillow_heif
sys.modules["pi_heif"] = pillow_heif  # The first release imports the library under its earlier name.
import hcedge, tests.tiny
assert pathlib.Path(hcedge.__file__).is_relative_to(pathlib.Path.cwd())
tests.tiny.build(pathlib.Path("written"))
"""


class Release:
    """A checkout of one commit. `written` is the tiny model, bundle and memes that its own `tests.tiny` built."""

    def __init__(self, commit, folder):
        self.source, self.written = folder.resolve(), folder.resolve() / "written"
        archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[1], capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout lacks the history that holds commit {commit}")
        subprocess.run(["tar", "x"], cwd=self.source, input=archive.stdout, check=True)
        self.run(BUILD_TINY)

    def run(self, program, *arguments):
        """Run a Python program on this release's code, and return what it prints."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(self.source), str(self.source / "export")])}
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.source, env=environment, text=True)
