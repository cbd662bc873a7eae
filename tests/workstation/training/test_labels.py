import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hcedge import Manifest, ManifestError
from hcedge.bundle.settings import HATEFUL
from hcedge.manifests import Meme
from hcedge_export import train
from hcedge_export.features.extraction import Content
from hcedge_export.training.labels import Labelled, apply_corrections, read_labelled
from hcedge_export.training.scripts import warn_of_unreadable_scripts


def corrected(*manifests):
    """Take rows of (image, caption, label, weight), and return those that remain with the count of changed labels."""
    rows = [(number, *row) for number, manifest in enumerate(manifests) for row in manifest]
    numbers, files, captions, labels, weights = zip(*rows, strict=True)
    memes = [Meme(0, file, caption) for file, caption in zip(files, captions, strict=True)]
    labelled = Labelled(memes, np.array(labels, float)[:, None], np.array(weights), np.array(numbers))
    found = apply_corrections(labelled, [Content(meme.image, meme.caption or "as read") for meme in memes], 1)
    kept = found.labelled.take(found.kept)
    return [
        (m.image, m.caption, t[0], w) for m, t, w in zip(kept.memes, kept.truth, kept.weights, strict=True)
    ], found.changed


def test_the_last_manifest_has_the_last_word():
    first = [("a", "tea", 0, 1), ("b", "tea", 0, 1), ("c", "tea", 0, 1)]
    second, third = [("a", "tea", 1, 5), ("b", "tea", 1, 1)], [("b", "tea", 0, 2), ("d", "tea", 1, 1)]
    assert corrected(first, second, third) == ([("a", "tea", 1, 5), ("b", "tea", 0, 2), first[2], third[1]], 1)


def test_the_same_picture_with_other_words_is_another_meme():
    first, second = [("a", "tea", 0, 1)], [("a", "coffee", 1, 1)]
    assert corrected(first, second) == (first + second, 0)


def test_repeats_within_a_manifest_stay_and_are_all_corrected():
    first = [("a", "tea", 0, 1), ("a", "tea", 1, 1)]
    assert corrected(first) == (first, 0)
    assert corrected(first, [("a", "tea", 1, 1)]) == ([("a", "tea", 1, 1)] * 2, 1)


def test_without_a_caption_the_image_decides_unless_that_is_ambiguous():
    assert corrected([("a", "tea", 0, 1)], [("a", None, 1, 1)]) == ([("a", "tea", 1, 1)], 1)
    assert corrected([("a", None, 0, 1)], [("a", "tea", 1, 1)]) == ([("a", None, 1, 1)], 1)
    assert corrected([("a", "tea", 0, 1), ("a", "coffee", 0, 1)], [("a", None, 1, 1)])[1] == 0


def test_a_weight_of_zero_removes_a_meme():
    assert corrected([("a", "tea", 0, 1), ("b", "tea", 0, 1)], [("a", "tea", 0, 0)])[0] == [("b", "tea", 0, 1)]


def test_weights_are_read_from_their_column(write_manifest, tmp_path):
    (tmp_path / "a.png").touch()

    def read(*weights, column=None):
        rows = [
            {"img": "a.png", "text": "", "label": row % 2, "Weight": w} for row, w in enumerate([1, 1, 1, *weights])
        ]
        return read_labelled("training", [Manifest(write_manifest(rows))], [HATEFUL], column).weights.tolist()[3:]

    assert read(2.5, "3", None, "") == [2.5, 3, 1, 1]
    for bad in (-1, "nan", "inf", "heavy", [1], True):
        with pytest.raises(ManifestError, match="line 4: the weight"):
            read(bad)
    with pytest.raises(ManifestError, match="column 'importance'"):
        read(1, column="importance")


def test_train_counts_corrections_and_warns_of_scripts(tiny, memes, write_manifest, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hcedge")
    memes = [replace(meme, caption=f"चाय का समय {row}") for row, meme in enumerate(memes[:40])]
    later = [*(replace(meme, label=1 - meme.label) for meme in memes[:6]), *memes[6:8]]
    manifests = [write_manifest(memes, "a.jsonl"), write_manifest(later, "b.jsonl")]
    result = train(manifests, tmp_path / "model", val=manifests[0], backbone=str(tiny / "clip"), dim=4, recipe="paper")
    assert (result.rows, result.corrections) == (40, 6)
    assert "replaced the labels of 6 memes, and repeated those of 2" in caplog.text
    assert "most often Devanagari" in caplog.text
    assert "--backbone ViT-B-16-SigLIP2" in caplog.text


@pytest.mark.parametrize(
    ("captions", "multilingual", "warned"),
    [
        (["время чая"] * 2 + ["tea"] * 8 + [""] * 50, False, True),
        (["время чая"] * 2 + ["tea"] * 8, True, False),
        (["время чая"] + ["tea"] * 30, False, False),
        (["schöne Grüße", "\U0001d42d\U0001d41e\U0001d41a", "green tea 茶", "😂 123"], False, False),
    ],
)
def test_only_many_captions_in_an_unreadable_script_warn(captions, multilingual, warned, caplog):
    spec = SimpleNamespace(name="backbone", architecture=SimpleNamespace(multilingual=multilingual))
    warn_of_unreadable_scripts(captions, SimpleNamespace(spec=spec))
    assert bool(caplog.text) == warned
