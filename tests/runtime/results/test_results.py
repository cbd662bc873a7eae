import csv
import json
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcedge.bundle.settings import Output
from hcedge.results.rows import Csv

FP32 = ("--device", "cpu", "--precision", "fp32")


@pytest.fixture
def long_manifest(memes, write_manifest):
    return write_manifest([replace(memes[row % len(memes)], id=row) for row in range(1500)])


def start(bundle, *arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "hcedge", "-q", "predict", bundle, *FP32, *arguments], **options)


def ids_in(path):
    with path.open(newline="") as file:
        return [int(row["id"]) for row in (csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))]


@given(st.text(st.sampled_from("=+-@;,'\" \t\r\n\x1ba1"), max_size=8))
def test_no_text_becomes_a_formula_or_a_second_line(text):
    line = Csv([Output("hateful")]).line({"id": text, "score": 0.5, "label": 1, "text": text})
    assert line.isprintable()
    for separator in ",;":
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in next(csv.reader([line], delimiter=separator)))


@pytest.mark.parametrize(("name", "stop"), [("out.jsonl", signal.SIGKILL), ("out.csv", signal.SIGINT)])
def test_a_stopped_run_resumes_with_no_row_lost_or_doubled(cli, bundle, long_manifest, tmp_path, name, stop):
    output = tmp_path / name
    with start(bundle, long_manifest, "-o", output, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 2000):
            time.sleep(0.005)
        process.send_signal(stop)
    assert 0 < len(ids_in(output)) < 1500
    with output.open("a") as file:
        file.write('{"id": 99')  # as a power cut would leave it
    command = ("predict", bundle, long_manifest, "-o", output)
    assert "--resume" in cli(*command, *FP32, status=2).stderr
    assert "another model or variant" in cli(*command, "--resume", "--precision", "int8", status=2).stderr
    for _ in range(2):
        cli(*command, "--resume", *FP32)
        assert ids_in(output) == list(range(1500))
    assert sorted(tmp_path.iterdir()) == [long_manifest, output]


def test_resume_never_touches_a_file_that_is_not_this_runs(cli, bundle, memes, write_manifest, tmp_path):
    manifest, output = write_manifest(memes[:3]), tmp_path / "out.jsonl"
    for text in ("my notes", "my notes\n", '{"id": "other", "score": 0.5}\n', manifest.read_text()):
        output.write_text(text)
        cli("predict", bundle, manifest, "-o", output, "--resume", status=2)
        assert output.read_text() == text


def test_a_full_disk_leaves_the_earlier_output_whole(cli, bundle, long_manifest, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    output = tmp_path / "out.jsonl"
    output.write_text("earlier")
    process = start(bundle, long_manifest, "-o", output, "--overwrite", preexec_fn=small_disk, stderr=subprocess.PIPE)
    assert (process.communicate()[1], process.returncode) == (b"Error: [Errno 27] File too large\n", 1)
    assert output.read_text() == "earlier"
    assert len(ids_in(tmp_path / "out.jsonl.partial")) > 10
    cli("predict", bundle, long_manifest, "-o", output, "--resume", *FP32)
    assert ids_in(output) == list(range(1500))


def test_a_closed_pipe_ends_quietly(bundle, long_manifest):
    with start(bundle, long_manifest, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["id"] == 0
        process.stdout.close()
        assert process.stderr.read() == b""
