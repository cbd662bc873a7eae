import csv
import io
import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcedge import Manifest
from hcedge.bundle.settings import Output
from hcedge.errors import HcedgeError
from hcedge.host.files import BusyError
from hcedge.manifests import Meme
from hcedge.results.resumable import ResultsFile
from hcedge.results.rows import Csv, JsonLines, TerminalTable
from hcedge.results.writing import write_results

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
    on_a_small_disk = (  # The disk fills once the model is loaded.
        "import resource, hcedge.cli, hcedge.results.writing as writing; write = writing.write_results; "
        "writing.write_results = lambda *a, **k: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)) or "
        "write(*a, **k); hcedge.cli.main()"
    )
    output = tmp_path / "out.jsonl"
    output.write_text("earlier")
    arguments = ("-q", "predict", bundle, *FP32, long_manifest, "-o", output, "--overwrite")
    process = subprocess.run([sys.executable, "-c", on_a_small_disk, *arguments], stderr=subprocess.PIPE)
    assert (process.stderr, process.returncode) == (b"Error: [Errno 27] File too large\n", 1)
    assert output.read_text() == "earlier"
    assert len(ids_in(tmp_path / "out.jsonl.partial")) > 10
    cli("predict", bundle, long_manifest, "-o", output, "--resume", *FP32)
    assert ids_in(output) == list(range(1500))


def test_a_run_resumes_only_with_the_known_memes_that_it_began_with(tmp_path):
    memes, path = [Meme(name, b"", "") for name in "ab"], tmp_path / "out.jsonl"

    def stopped():
        yield {"id": "a", "score": 0.5}
        raise KeyboardInterrupt

    (file := ResultsFile(path, JsonLines())).remaining(memes, "model", "digest")
    with pytest.raises(KeyboardInterrupt):
        file.write(stopped())
    for other in ("", "another digest"):
        with pytest.raises(HcedgeError, match="other known memes"):
            ResultsFile(path, JsonLines(), resume=True).remaining(memes, "model", other)
    assert list(ResultsFile(path, JsonLines(), resume=True).remaining(memes, "model", "digest")) == memes[1:]


def test_a_closed_pipe_ends_quietly(bundle, long_manifest):
    with start(bundle, long_manifest, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["id"] == 0
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_finished_file_goes_on_only_with_its_own_model(cli, bundle, memes, write_manifest, tmp_path, name):
    output = tmp_path / name
    cli("predict", bundle, write_manifest(memes[:2]), "-o", output, *FP32)
    first, command = output.read_text(), ("predict", bundle, write_manifest(memes[:4]), "-o", output, "--resume")
    for other in (("--precision", "int8"), (*FP32, "--threshold", "0.9")):
        assert "another model or variant" in cli(*command, *other, status=2).stderr
        assert output.read_text() == first
    cli(*command, *FP32)
    assert output.read_text().startswith(first)
    assert output.read_text().count("\n") == first.count("\n") + 2
    write_manifest(memes[1:])
    message = cli(*command, *FP32, status=2).stderr
    assert f"has id {memes[0].id!r}, but the next meme in the manifest is {memes[1].id!r}" in message


def test_a_finished_file_that_names_no_model_is_not_extended(cli, bundle, memes, write_manifest, tmp_path):
    options = ("-o", tmp_path / "out.csv", "--format", "challenge", "--resume")
    for _ in range(2):
        cli("predict", bundle, write_manifest(memes[:2]), *options)
    assert "does not say which model" in cli("predict", bundle, write_manifest(memes[:4]), *options, status=2).stderr


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}], ids=str)
def test_a_second_run_on_one_output_is_refused(fp32, memes, tmp_path, options):
    output = tmp_path / "out.jsonl"

    class Interrupted(list):
        def __iter__(self):
            for number, meme in enumerate(memes[:40]):
                if number == 39:
                    with pytest.raises(BusyError, match="another run is writing"):
                        write_results(fp32, memes[:40], output, **options)
                yield meme

    write_results(fp32, Interrupted(memes[:40]), output)
    assert [json.loads(line)["id"] for line in output.read_text().splitlines()] == [meme.id for meme in memes[:40]]
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("name", ["scores.jsonl", "scores", "metadata.csv", "scores.parquet"])
def test_results_may_go_into_the_folder_that_is_scored(cli, bundle, fp32, memes, tmp_path, name):
    folder = tmp_path / "memes"
    (folder / "more").mkdir(parents=True)
    shutil.copy(memes[0].image, folder / "more/a.png")
    (folder / "more/metadata.jsonl").write_text('{"file_name": "a.png", "text": "tea"}')
    for _ in range(2):  # A file that is taken for a meme fails, and the exit status would be 1.
        cli("predict", bundle, folder, "-o", folder / name, "--overwrite", *FP32)
    assert write_results(fp32, Manifest(folder), folder / name, overwrite=True) == 0


def test_every_form_carries_the_match_and_the_model(tmp_path):
    from pyarrow.parquet import read_table

    from hcedge.results.parquet import write_parquet

    match, outputs = {"id": "=case 7", "label": 1, "similarity": 0.99}, [Output("hateful")]
    rows = [{"id": "a", "score": 0.25, "label": 1, "match": match, "model": "m"}, {"id": "b", "error": "lost"}]
    layout = Csv(outputs)
    first, second = csv.DictReader(io.StringIO("\n".join([layout.header, *map(layout.line, rows)])))
    assert [first[f"match.{name}"] for name in match] == ["'=case 7", "1", "0.99"]
    assert (first["model"], second["match.id"]) == ("m", "")
    assert TerminalTable().line(rows[0]) == "0.2500  flagged  a  (known: =case 7)"
    write_parquet(tmp_path / "out.parquet", rows, outputs)
    assert read_table(tmp_path / "out.parquet", columns=["match", "model"]).to_pylist() == [
        {"match": match, "model": "m"},
        {"match": None, "model": None},
    ]
