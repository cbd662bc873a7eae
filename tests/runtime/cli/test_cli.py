import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from hcedge.results import rows as results

FP32 = ("--device", "cpu", "--precision", "fp32")


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_predict_one_image(cli, bundle, memes, reference_scores):
    result = cli("predict", bundle, memes[0].image, "--text", memes[0].caption, *FP32)
    (row,) = rows_of(result.stdout)
    assert row["score"] == pytest.approx(reference_scores[0], abs=1e-4)
    assert row["label"] == (row["score"] >= 0.5)
    assert "cpu-fp32" in result.stderr


def test_predict_goes_on_past_a_bad_row(cli, bundle, memes, reference_scores, write_manifest):
    manifest = write_manifest([memes[0], replace(memes[1], image="gone.png"), memes[2]])
    rows = rows_of(cli("predict", bundle, manifest, *FP32, status=1).stdout)
    assert [row["id"] for row in rows] == [meme.id for meme in memes[:3]]
    assert set(rows[1]) == {"id", "error", "code"}
    assert rows[2]["score"] == pytest.approx(reference_scores[2], abs=1e-4)


def test_a_malformed_manifest_stops_before_any_work(cli, bundle, memes, write_manifest):
    manifest = write_manifest(memes[:2])
    manifest.write_text(manifest.read_text() + "{oops\n")
    result = cli("predict", bundle, manifest, status=2)
    assert (result.stdout, "memes.jsonl, line 3" in result.stderr) == ("", True)


def test_an_output_file_is_replaced_only_on_request(cli, bundle, manifest, tmp_path):
    output = tmp_path / "scores.jsonl"
    output.write_text("mine")
    assert "--overwrite" in cli("predict", bundle, manifest.path, "-o", output, status=2).stderr
    assert output.read_text() == "mine"
    cli("predict", bundle, manifest.path, "-o", output, "--overwrite")
    assert len(rows_of(output.read_text())) == len(manifest)
    assert list(tmp_path.iterdir()) == [output]


def test_a_terminal_gets_a_table_that_user_text_cannot_drive():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    rows = [{"id": "a\x1b[2J\nb", "score": 0.75, "label": 1}, {"id": "c", "error": "no \u202egood"}]
    assert results.write_rows(rows, terminal) == 1
    assert terminal.getvalue().splitlines() == [
        "score   label    id",
        "0.7500  flagged  a\\x1b[2J\\nb",
        "error            c: no \\u202egood",
    ]


def test_eval_gives_scikit_learns_figures(cli, bundle, manifest, reference_scores):
    report = json.loads(cli("eval", bundle, manifest.path, "--json", *FP32).stdout)
    truth, flagged = manifest.truth(), np.array(reference_scores) >= 0.5
    assert report["variant"] == "cpu-fp32"
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(truth, flagged))
    assert report["weighted_f1"] == pytest.approx(metrics.f1_score(truth, flagged, average="weighted"))
    assert report["auroc"] == pytest.approx(metrics.roc_auc_score(truth, reference_scores), abs=1e-3)
    assert report["majority_baseline"]["accuracy"] == 0.5
    assert "always the majority" in cli("eval", bundle, manifest.path).stdout


def test_eval_counts_failed_rows(cli, bundle, memes, write_manifest):
    manifest = write_manifest([*memes[:6], replace(memes[6], image="gone.png")])
    report = json.loads(cli("eval", bundle, manifest, "--json", status=1).stdout)
    assert (report["rows"], [failure["id"] for failure in report["failures"]]) == (6, [memes[6].id])


def test_parity_against_saved_scores(cli, bundle, tiny, manifest, write_manifest):
    saved = rows_of((tiny / "reference.jsonl").read_text())

    def parity(rows, *options, status):
        return cli("parity", bundle, manifest.path, "--reference", write_manifest(rows), *options, status=status)

    assert "PASSED" in parity(saved[::-1], status=0).stdout
    saved[5]["score"] += 0.001
    report = json.loads(parity(saved, "--json", *FP32, status=1).stdout)
    assert (report["parity"]["misses"], report["worst_rows"][0]["id"]) == (["max_difference"], saved[5]["id"])
    assert f"no score for id '{saved[0]['id']}'" in parity(saved[1:], status=2).stderr


def test_info_lists_and_verifies_the_variants(cli, bundle_copy):
    assert "cpu-int8" in cli("info", bundle_copy).stdout
    (bundle_copy / "cpu-fp32" / "image.onnx").unlink()
    assert "image.onnx is missing" in cli("info", bundle_copy, status=2).stderr


def test_limits_are_adjustable(cli, bundle, memes):
    command = ("predict", bundle, memes[0].image, "--text", "tea and cake", "--limit")
    assert "past the limit of 5" in cli(*command, "caption_characters=5", status=1).stdout
    assert "megapixels" in cli(*command, "pixels=5", status=2).stderr


@pytest.mark.parametrize(
    ("absent", "command", "extra"), [("torch", "export", "export,cpu"), ("onnxruntime", "eval", "cpu")]
)
def test_a_missing_extra_names_the_install_command(bundle, manifest, absent, command, extra):
    program = f"import sys; sys.modules[{absent!r}] = None; from hcedge.cli import main; main()"
    arguments = ["-o", "unused"] if command == "export" else [manifest.path, "--device", "cpu"]
    result = subprocess.run(
        [sys.executable, "-c", program, command, bundle, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert f'pip install ".[{extra}]"' in result.stderr
    assert "Traceback" not in result.stderr


def test_info_describes_a_model_folder_and_gives_json(cli, tiny):
    assert "align fusion" in cli("info", tiny / "model").stdout
    model, bundle = (json.loads(cli("info", tiny / name, "--json").stdout) for name in ("model", "bundle"))
    assert model["model"]["fingerprint"] == bundle["bundle"]["model"]["fingerprint"]
    assert (bundle["verified"], bundle["machine"]["cpu"]["ready"]) == (True, True)


def test_quiet_works_before_the_command_and_after_it(cli, bundle, memes):
    call = ["predict", bundle, memes[0].image, "--text", "tea"]
    assert ["Running" in cli(*words).stderr for words in (call, ["-q", *call], [*call, "-q"])] == [True, False, False]


def test_only_export_lists_the_options_for_upstream_checkpoints(cli):
    assert ["--image-heads" in cli(name, "--help").stdout for name in ("predict", "export")] == [False, True]
