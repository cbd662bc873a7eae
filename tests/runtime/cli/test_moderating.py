"""Known memes and `why`, from the command line and from Python, on the tiny model."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageOps

from hcedge import Classifier, KnownError, why
from hcedge.inference.occlusion import GRID


def test_a_decision_overrides_the_label_at_once_and_leaves_the_score(cli, bundle, memes, write_manifest, tmp_path):
    running = Classifier(bundle, "cpu", "fp32", 1, known=tmp_path / "decisions")
    memes = [memes[row] for row in (0, 1, 3, 2, 4, 5, 7, 6)]  # Each picture comes twice, once with each label.
    pairs = [(meme.image, meme.caption) for meme in memes]
    before = list(running.predict_many(pairs))
    assert {result.label for result in before[::2]} == {0, 1}
    assert not any(result.match for result in before)
    decided = [replace(meme, label=1 - result.label) for meme, result in zip(memes[::2], before[::2], strict=True)]
    cli("remember", bundle, write_manifest(decided), "--known", tmp_path / "decisions", "--precision", "int8")
    after = list(running.predict_many(pairs))
    for meme, old, new in zip(decided, before[::2], after[::2], strict=True):
        assert (new.match.id, new.match.label, new.label, new.score) == (meme.id, meme.label, meme.label, old.score)
        assert new.labels == {"hateful": meme.label}
        assert new.to_dict()["match"] == {"id": meme.id, "label": meme.label, "similarity": new.match.similarity}
    assert after[1::2] == before[1::2]  # These have the same pictures, with another colour in their captions.
    result = cli("forget", *(meme.id for meme in decided), "unknown", "--known", tmp_path / "decisions", status=1)
    assert "Forgot 4 of 5" in result.output
    assert list(running.predict_many(pairs)) == before


def test_decisions_survive_a_new_head_and_not_a_new_backbone(bundle, bundle_copy, memes, tmp_path):
    pair = memes[0].image, memes[0].caption
    name = Classifier(bundle, "cpu", known=tmp_path / "decisions").remember(*pair, label=1)
    index = json.loads((bundle_copy / "bundle.json").read_text())
    index["model"]["fingerprint"], index["baseline"] = "retrained", None
    (bundle_copy / "bundle.json").write_text(json.dumps(index))
    for file in ("decisions", "made without a baseline"):
        retrained = Classifier(bundle_copy, "cpu", known=tmp_path / file)
        if not len(retrained.known):
            retrained.remember(*pair, label=1, id=name)
        assert retrained.predict(*pair).match.id == name
        assert retrained.forget(name, "other") == [name]
    index["model"]["towers_fingerprint"] = "other weights"
    (bundle_copy / "bundle.json").write_text(json.dumps(index))
    with pytest.raises(KnownError, match="another backbone"):
        Classifier(bundle_copy, "cpu", known=tmp_path / "decisions")


def test_an_allowance_holds_whether_or_not_a_large_jpeg_is_decoded_at_a_reduced_size(bundle, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    ImageOps.expand(Image.fromarray(noise).resize((803, 803)), 37, "white").save(tmp_path / "large.jpg")
    whole, reduced = (Classifier(bundle, "cpu", "fp32", 1, known=tmp_path / "decisions") for _ in range(2))
    reduced.preprocessor = replace(reduced.preprocessor, reduced_decoding=True)
    for name, (writer, reader) in enumerate([(whole, reduced), (reduced, whole)]):
        writer.remember(tmp_path / "large.jpg", "tea", label=0, id=name)
        assert reader.predict(tmp_path / "large.jpg", "tea").match.id == str(name)


def test_remember_guesses_no_label_and_names_the_memes_that_it_cannot_read(
    cli, bundle, memes, write_manifest, tmp_path
):
    known = ("--known", tmp_path / "decisions")
    assert "--label 1" in cli("remember", bundle, memes[0].image, "--text", "tea", *known, status=2).output
    cli("remember", bundle, write_manifest([memes[0], replace(memes[1], label=None)]), *known, status=2)
    result = cli("remember", bundle, write_manifest([memes[1], replace(memes[2], image="gone.png")]), *known, status=1)
    assert "Blocked 1 and allowed 0. Decisions in the file: 1." in result.output
    assert memes[2].id in result.output
    result = cli("remember", bundle, memes[0].image, "--text", "tea", "--label", 0, *known)
    assert "Blocked 0 and allowed 1. Decisions in the file: 2." in result.output
    cli("forget", "x", "--known", tmp_path / "mistyped", status=2)
    assert not (tmp_path / "mistyped").exists()


def test_remember_takes_neither_the_models_labels_nor_rows_that_disagree(cli, bundle, memes, write_manifest, tmp_path):
    known = ("--known", tmp_path / "decisions")
    scored = write_manifest([replace(meme, id=str(meme.image)) for meme in memes[:2]])
    for name in ("results.jsonl", "results.csv"):
        cli("predict", bundle, scored, "-o", tmp_path / name)
        assert (
            "hcedge predict"
            in cli("remember", bundle, tmp_path / name, "--image-column", "id", *known, status=2).output
        )
    twin = shutil.copy(memes[0].image, tmp_path / "twin.png")
    rows = [memes[0], memes[2], replace(memes[0], id="twin", image=twin, label=1 - memes[0].label)]
    message = cli("remember", bundle, write_manifest(rows), *known, status=2).output
    assert "line 1" in message and "line 3 (id twin)" in message and "line 2" not in message
    assert "in force: 0" in cli("known", "list", *known).output


def test_decisions_are_listed_and_move_to_another_backbone(cli, bundle, bundle_copy, memes, write_manifest, tmp_path):
    old, new, export, folder = (tmp_path / name for name in ("old", "new", "export.jsonl", "images"))
    rows = [
        {"img": meme.image, "text": meme.caption, "label": row % 2, "id": row} for row, meme in enumerate(memes[:6:2])
    ]
    rows[1]["Reason"] = "its own \x1b[2J"
    cli("remember", bundle, write_manifest(rows), "--known", old, "--moderator", "night shift", "--reason", "reported")
    listed = [json.loads(line) for line in cli("known", "list", old, "--json").stdout.splitlines()]
    assert [(line["reason"], line["source"]) for line in listed[:2]] == [
        ("reported", str(memes[0].image)),
        (rows[1]["Reason"], str(memes[2].image)),
    ]
    table = cli("known", "list", old).stdout
    assert "night shift" in table and "\x1b" not in table
    cli("known", "export", old, "-o", export)
    assert cli("known", "export", "--known", old).stdout == export.read_text()
    cli("known", "export", old, "-o", old, "--overwrite", status=2)
    index = json.loads((bundle_copy / "bundle.json").read_text())
    index["model"]["towers_fingerprint"] = "other weights"
    (bundle_copy / "bundle.json").write_text(json.dumps(index))
    folder.mkdir()
    for row in (0, 1):
        shutil.copy(rows[row]["img"], folder / f"renamed {row}")
    result = cli("known", "import", export, "--known", new, "--bundle", bundle_copy, "--images", folder, status=1)
    assert "Blocked 1 and allowed 1" in result.output
    moved = Classifier(bundle_copy, "cpu", known=new)
    assert [moved.predict(row["img"], row["text"]).match.id for row in rows[:2]] == ["0", "1"]
    assert [asdict(event) for event in moved.known.listing()] == listed[:2]
    assert "another backbone" in cli("known", "import", export, "--known", new, status=2).output


def test_why_gives_the_scores_of_the_meme_without_each_part(fp32):
    size = fp32.preprocessor.settings.image_size
    picture = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    reasons = why(fp32, picture, "Red shape red 猫犬")
    left = {"red": "shape 猫犬", "shape": "Red red 猫犬", "猫": "Red shape red 犬", "犬": "Red shape red 猫"}
    expected = {word: fp32.predict(picture, rest).score for word, rest in left.items()}
    assert {word.text: word.score_without for word in reasons.words} == pytest.approx(expected, rel=1e-3)
    for region in reasons.regions:
        painted, side = picture.copy(), size // GRID
        painted[region.row * side :, region.column * side :][:side, :side] = picture.mean(axis=(0, 1)).round()
        assert region.score_without == pytest.approx(fp32.predict(painted, reasons.caption).score, rel=1e-3)
    for parts in (reasons.words, reasons.regions):
        assert all((part.effect > 0) == (part.score_without < reasons.prediction.score) for part in parts)
    assert why(fp32, picture, "").words == []
    assert len(why(fp32, picture, " ".join(f"w{number}" for number in range(120))).words) == 60


def test_why_puts_first_what_pushed_hardest_towards_the_decision(fp32, memes):
    both = [why(fp32, meme.image, meme.caption) for meme in memes[:2]]
    assert [reasons.prediction.label for reasons in both] == [0, 1]
    for reasons, strongest in zip(both, (min, max), strict=True):
        for parts in (reasons.words, reasons.regions):
            assert parts[0].effect == strongest(part.effect for part in parts)


def test_why_explains_the_frame_that_gave_the_score(fp32, memes, tmp_path):
    frames = [Image.open(meme.image).resize((64, 64)) for meme in memes[:6:2]]
    for order in (frames, frames[::-1]):
        order[0].save(tmp_path / "moving.png", save_all=True, append_images=order[1:])
        reasons = why(fp32, tmp_path / "moving.png", "this one is red")
        assert np.array_equal(reasons.picture, why(fp32, order[reasons.prediction.frame], "this one is red").picture)


class Page(HTMLParser):
    """Collects the tags, and the text that is outside any blurred label."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.visible, self.blurred = set(), "", False
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.blurred |= tag == "label"
        assert self.blurred or tag != "img"

    def handle_endtag(self, tag):
        self.blurred &= tag != "label"

    def handle_data(self, text):
        self.visible += "" if self.blurred else text


def test_why_needs_no_torch_and_keeps_the_meme_blurred_and_its_text_inert(bundle, memes, tmp_path):
    caption = "teapot <script>alert(1)</script> \x1b[2J"
    classifier = Classifier(bundle, "cpu", known=tmp_path / "decisions")
    classifier.remember(memes[0].image, caption, label=1, id="<iframe>\x1b[31m")
    program = "import sys; sys.modules['torch'] = None; from hcedge.cli import main; main()"
    arguments = ["why", bundle, memes[0].image, "--text", caption, "--known", "decisions", "--report", "why.html"]
    command = [sys.executable, "-c", program, *arguments]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert all(part in printed for part in ("teapot", "blocked", "<iframe>", classifier.identity))
    assert "\x1b" not in printed
    markup = (tmp_path / "why.html").read_text()
    page = Page(markup)
    assert page.tags & {"img", "script", "iframe"} == {"img"}
    assert "teapot" in markup
    assert "teapot" not in page.visible


def test_why_prints_json(cli, bundle, memes):
    printed = json.loads(cli("why", bundle, memes[0].image, "--text", "tea time", "--json").stdout)
    assert ({word["text"] for word in printed["words"]}, len(printed["regions"])) == ({"tea", "time"}, GRID**2)
