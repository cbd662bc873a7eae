import csv
import itertools
import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from hcedge import Classifier, ManifestError, evaluate
from hcedge.errors import UnreadTextError
from hcedge.evaluation.edits import EDITS
from hcedge.inputs import ocr
from hcedge.reports.tables import evaluation_sections

FP32 = ("--device", "cpu", "--precision", "fp32")
MARKUP = '</b><script>alert(1)</script><img src="x">'


@pytest.fixture(scope="module")
def right(memes, reference_scores):
    return np.array([(score >= 0.5) == meme.label for meme, score in zip(memes, reference_scores, strict=True)])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_manifests_are_reported_each_and_pooled_with_their_overlap(fp32, memes, right, write_manifest):
    first, second = write_manifest(memes[:80], "a.jsonl"), write_manifest(memes[70:], "b.jsonl")
    report = evaluate(fp32, first, second)
    assert [figures.accuracy for figures in report.manifests.values()] == [right[:80].mean(), right[70:].mean()]
    assert (report.rows, report.accuracy) == (130, np.concatenate([right[:80], right[70:]]).mean())
    assert report.duplicates == [[meme.id, meme.id] for meme in memes[70:80]]


def test_slices_by_plain_and_list_columns(fp32, memes, right, write_manifest):
    rows = [
        {
            "img": meme.image,
            "text": meme.caption,
            "label": meme.label,
            "Source": "ab"[row >= 50],
            "tags": ["x", "y"][: row % 3],
        }
        for row, meme in enumerate(memes)
    ]
    slices = evaluate(fp32, write_manifest(rows), slices=["source", "tags"]).slices
    assert {name: part.accuracy for name, part in slices["source"].items()} == {
        "a": right[:50].mean(),
        "b": right[50:].mean(),
    }
    assert {name: part.rows for name, part in slices["tags"].items()} == {"(none)": 40, "x": 80, "y": 40}
    with pytest.raises(ManifestError, match="no meme has a column 'origin'"):
        evaluate(fp32, write_manifest(rows), slices=["origin"])


@pytest.mark.parametrize("shared", ["image", "caption"])
def test_confounders_equal_a_count_over_all_pairs(fp32, manifest, memes, right, shared):
    pairs = [
        [a, b]
        for a, b in itertools.combinations(range(len(memes)), 2)
        if getattr(memes[a], shared) == getattr(memes[b], shared) and memes[a].label != memes[b].label
    ]
    found = evaluate(fp32, manifest).confounders[f"same_{shared}"]
    assert (found.pairs, found.both_right) == (len(pairs), right[pairs].all(axis=1).mean())
    assert found.accuracy == right[np.unique(pairs)].mean()


def test_against_gives_paired_differences(fp32, bundle_copy, manifest, reference_scores):
    index = json.loads((bundle_copy / "bundle.json").read_text())
    index["outputs"][0]["threshold"] = 0.9
    (bundle_copy / "bundle.json").write_text(json.dumps(index))
    old = Classifier(bundle_copy, "cpu", "fp32")
    report = evaluate(fp32, manifest, against=old)
    assert report.against.changed_decisions == sum(0.5 <= score < 0.9 for score in reference_scores)
    assert report.against.metrics["accuracy"].difference == report.accuracy - evaluate(old, manifest).accuracy
    assert report.against.metrics["auroc"].interval == (0, 0)


def test_one_class_has_no_auroc_and_says_so(cli, bundle, memes, write_manifest, tmp_path):
    result = cli("eval", bundle, write_manifest(memes[::2]), "--json", "--report", tmp_path / "page.html")
    assert (json.loads(result.stdout)["auroc"], "one class" in result.stderr) == (None, True)


def test_the_challenge_file(cli, bundle, memes, reference_scores, write_manifest, tmp_path):
    manifest = write_manifest([*memes[:4], replace(memes[4], image="gone.png")])
    cli("eval", bundle, manifest, "--submission", tmp_path / "out.csv", *FP32, status=1)
    text = (tmp_path / "out.csv").read_text()
    *rows, failed = csv.DictReader(text.splitlines())
    assert [float(row["proba"]) for row in rows] == pytest.approx(reference_scores[:4], abs=1e-4)
    assert failed == {"id": memes[4].id, "proba": "", "label": ""}
    assert cli("predict", bundle, manifest, "--format", "challenge", *FP32, status=1).stdout == text


@pytest.mark.parametrize("command", ["eval", "parity"])
def test_a_page_keeps_text_as_text_and_memes_out_unless_asked(cli, bundle, memes, write_manifest, tmp_path, command):
    rows = [replace(meme, id=f"{MARKUP}{row}", caption=f"secret {MARKUP}") for row, meme in enumerate(memes[:20])]
    manifest, path = write_manifest(rows), tmp_path / "page.html"
    cli("predict", bundle, manifest, "-o", tmp_path / "scores.jsonl", *FP32)
    options = ("--slice", "id") if command == "eval" else ("--reference", tmp_path / "scores.jsonl")
    cli(command, bundle, manifest, *options, *FP32, "--report", path)
    page = Page(path)
    assert (page.all("script"), page.all("img"), MARKUP in page.text, "secret" in page.text) == ([], [], True, False)
    assert page.all("svg")
    assert "--overwrite" in cli(command, bundle, manifest, *options, "--report", path, status=2).stderr
    cli(command, bundle, manifest, *options, *FP32, "--report", path, "--embed-memes", "--overwrite")
    page = Page(path)
    assert (page.all("script"), f"secret {MARKUP}" in page.text) == ([], True)
    assert {image["src"][:22] for image in page.all("img")} == {"data:image/jpeg;base64"}


def test_each_row_of_the_threshold_table_is_what_that_threshold_gives(bundle, fp32, manifest):
    report = evaluate(fp32, manifest)
    (row,) = (row for row in report.thresholds if row.threshold == 0.9)
    other = evaluate(Classifier(bundle, "cpu", "fp32", threshold=0.9), manifest)
    assert (row.precision, row.recall) == (other.classes[1].precision, other.classes[1].recall)
    assert (row.false_positive_rate, row.flag_rate) == pytest.approx(
        (1 - other.classes[0].recall, other.drift.flag_rate)
    )
    assert (report.model, report.threshold_note) == (fp32.identity, None)
    assert other.model != report.model
    assert "0.9 differs from the 0.5" in evaluation_sections(other)[0]


def test_the_page_names_the_model_and_its_curves_show_their_values(cli, bundle, fp32, manifest, tmp_path):
    report = json.loads(cli("eval", bundle, manifest.path, *FP32, "--json", "--report", tmp_path / "page.html").stdout)
    text = Page(tmp_path / "page.html").text
    (in_use,) = (row for row in report["thresholds"] if row["threshold"] == 0.5)
    assert f"Threshold 0.5: precision {in_use['precision']:.1%}, recall {in_use['recall']:.1%}" in text
    assert f"ROC: area {report['auroc']:.1%}" in text
    assert f"Model: {fp32.identity}" in text
    assert f"Drift: {report['drift']['distance']:.2f}" in text


def test_known_memes_decide_in_the_figures(bundle, memes, write_manifest, tmp_path):
    classifier = Classifier(bundle, "cpu", "fp32", known=tmp_path / "known")
    meme = next(meme for meme in memes if not classifier.predict(meme.image, meme.caption).label)
    classifier.remember(meme.image, meme.caption, label=1)
    report = evaluate(classifier, write_manifest([replace(meme, label=1)]))
    assert (report.matches, report.accuracy, report.confusion.true_positives) == (1, 1, 1)


def test_the_share_of_unread_text_is_reported(bundle, memes, write_manifest, monkeypatch):
    def refuse(*_, **__):
        raise UnreadTextError("the lettering cannot be read")

    monkeypatch.setattr(ocr.CaptionReader, "read", refuse)
    classifier = Classifier(bundle, "cpu", "fp32", threshold=0.999)  # The picture alone must not be enough to flag it.
    report = evaluate(classifier, write_manifest([*memes[:3], replace(memes[3], caption=None)]))
    assert "Refused for unread text: 25.0%" in str(evaluation_sections(report))


def test_survival_counts_the_decisions_on_edited_copies(fp32, memes, write_manifest):
    memes = [*memes[:16], replace(memes[16], image="gone.png")]
    report = evaluate(fp32, write_manifest(memes), edits=True)

    def labels(edit):
        return np.array([fp32.predict(edit(Image.open(meme.image)), meme.caption).label for meme in memes[:16]], bool)

    truth, before = np.array([meme.label for meme in memes[:16]], bool), labels(lambda picture: picture)
    for name in ("grey", "padded_black"):
        after, found = labels(EDITS[name]), report.survival.edits[name]
        assert (found.still_flagged, found.same_decision) == (after[truth & before].mean(), np.mean(after == before))
        assert found.false_positive_rate == after[~truth].mean()
    assert report.survival.edits["grey"].same_decision < 1
    assert [row[0] for row in evaluation_sections(report)[-1][1:]] == [name.replace("_", " ") for name in EDITS]
