"""`make test-gpu`'s own tests and their report, on the stand-ins."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_one_report_gives_the_machine_the_figures_and_each_failure(bundle, memes, write_manifest, tmp_path):
    given = {"BUNDLE": bundle, "MEMES": write_manifest(memes[:6]), "REFERENCE": tmp_path / "absent.jsonl"}
    command = "-m pytest -p tests.standins.machine -p no:cacheprovider tests/gpu -m gpu -k cuda-fp16 -q --tb=no -rN"
    result = subprocess.run(
        [sys.executable, *command.split()],
        cwd=Path(__file__).parents[3],
        env=os.environ | {f"HCEDGE_{name}": str(path) for name, path in given.items()},
        capture_output=True,
        text=True,
    )
    report = result.stdout.partition("Please send us this report")[2]
    assert (result.returncode, report.count("| passed |")) == (1, 3), result.stdout
    assert "- cuda: ready: Stand-in (sm_87)" in report
    assert re.search(r"\| cuda-fp16 \| the gate passes \| failed \| .*absent", report)
    assert re.search(r"\| passed \| p50 [\d.]+ ms", report)
    assert "| skipped | the bundle has no OCR graphs" in report
