"""OCR in the bundle, with its real networks, beside the tiny CLIP."""

import json
from dataclasses import replace

import pytest
from PIL import Image, ImageDraw, ImageFont

from hcedge import Classifier, write_results
from hcedge.bundle.index import Bundle
from hcedge.bundle.parity import Tolerances
from hcedge.evaluation import gate
from hcedge.inputs.ocr import stock
from hcedge_export import export
from hcedge_export.bundling import reading

pytestmark = pytest.mark.with_ocr

ROWS = 6
WORDS = ["lovely tea", "more cake", "quiet cat", "green door", "warm soup", "long walk"]


@pytest.fixture
def lettered(memes, write_manifest, tmp_path, monkeypatch):
    """The test memes, of which those that the OCR gate takes have lettering. The gate is told that a few will do."""
    monkeypatch.setattr(reading, "_MEMES", ROWS)
    for module in (reading, gate):
        monkeypatch.setattr(module, "MIN_OCR_ROWS", ROWS)
    rows = []
    for number, meme in enumerate(memes):
        image = Image.open(meme.image).convert("RGB").resize((192, 128))
        ImageDraw.Draw(image).rectangle((0, 0, 192, 40), "white")
        ImageDraw.Draw(image).text((8, 4), WORDS[number % ROWS], "black", ImageFont.load_default(28))
        image.save(path := tmp_path / f"{number}.png")
        rows.append(replace(meme, image=path))
    return rows


def test_a_bundle_reads_with_its_own_gated_graphs(cli, model, bundle, lettered, write_manifest, tmp_path, monkeypatch):
    options = {"reuse": bundle, "check": write_manifest(lettered), "targets": ["cpu"], "precisions": ["int8"]}
    export(model, tmp_path / "new", **options)
    (variant,) = Bundle.read(tmp_path / "new").variants
    assert (variant.ocr_precision, variant.ocr_parity.status, variant.ocr_parity.rows) == ("int8", "passed", ROWS)
    assert variant.ocr_parity.measures["same_words"].value == 1
    uploads = write_manifest([replace(meme, caption=None) for meme in lettered[:ROWS]], "uploads.jsonl")
    write_results(model.reference(), uploads, tmp_path / "reference.jsonl")

    monkeypatch.setattr(stock, "stock_path", None)  # From here on, the `ocr` extra's models are out of reach.
    classifier = Classifier(tmp_path / "new")
    assert [classifier.predict(meme.image).text for meme in lettered[:ROWS]] == WORDS
    command = ("parity", tmp_path / "new", uploads, "--reference", tmp_path / "reference.jsonl", "--json")
    assert json.loads(cli(*command, status=1).stdout)["ocr"]["status"] == "passed"  # Six memes are too few for INT8.
    saved = (tmp_path / "reference.jsonl").read_text()
    (tmp_path / "reference.jsonl").write_text(saved.replace("lovely tea", "other words"))
    assert "same_words" in json.loads(cli(*command, status=1).stdout)["ocr"]["misses"]


def test_ocr_that_misses_the_gate_falls_back_to_fp32(model, bundle, lettered, write_manifest, tmp_path, monkeypatch):
    write_graphs = reading.OcrExport.write_graphs
    verdicts = iter([0.5, 1.0])
    monkeypatch.setattr(
        reading.OcrExport, "write_graphs", lambda self, folder, *_: write_graphs(self, folder, "cpu", "fp32")
    )
    monkeypatch.setattr("hcedge.evaluation.parity.word_agreement", lambda *_: next(verdicts))
    export(
        model,
        tmp_path / "new",
        reuse=bundle,
        check=write_manifest(lettered),
        targets=["cpu"],
        precisions=["int8"],
        tolerances={"int8_ocr": Tolerances(same_words=0.9)},
    )
    assert Bundle.read(tmp_path / "new").variants[0].ocr_precision == "fp32"
    assert [path.name for path in (tmp_path / "new").glob("ocr-*")] == ["ocr-cpu-fp32"]
