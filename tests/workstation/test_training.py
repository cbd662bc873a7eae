import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from hcedge import ManifestError, evaluate, ocr
from hcedge.backends.ort import CpuBackend
from hcedge.scoring import Features
from hcedge_export import ModelError, load_model, train
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.head import HeadShape
from hcedge_export.training.cache import open_cache
from hcedge_export.training.features import extract_features
from hcedge_export.training.fitting import Rows, fit_head
from hcedge_export.training.platt import Platt
from tests.tiny import write_clip


def test_the_head_learns_a_label_that_needs_both_inputs(model, manifest):
    assert evaluate(model.reference(), manifest).auroc > 0.9


def test_scores_come_out_calibrated():
    rng = np.random.default_rng(0)

    mixing = rng.normal(size=(4, 64))  # like CLIP's, these features say each thing many times

    def rows(count):
        image, text = causes = rng.normal(5, 3, (2, count, 1, 4))
        chance = 1 / (1 + np.exp(1.5 - (image - text)[:, 0, 0] / 3))
        return Rows.of(list(map(Features, *(causes @ mixing).astype(np.float32))), rng.random(count) < chance), chance

    head = fit_head(HeadShape("align", (64, 64), (64, 64), (64,)), rows(2000)[0], rows(2000)[0], seed=0)
    unseen, chance = rows(1000)
    scores = unseen.served_logits(head).sigmoid().numpy()
    assert np.ptp(scores) > 0.7
    for fifth in np.split(scores.argsort(), 5):
        assert scores[fifth].mean() == pytest.approx(chance[fifth].mean(), abs=0.05)


def test_platt_scaling_is_logistic_regression():
    rng = np.random.default_rng(0)
    logits = rng.normal(-0.3, 0.02, 5000)
    truth = rng.random(5000) < 1 / (1 + np.exp(-(80 * logits + 23)))
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(logits[:, None], truth)
    platt = Platt.fit(torch.tensor(logits), torch.tensor(truth))
    assert (platt.slope, platt.intercept) == pytest.approx(
        (expected.coef_.item(), expected.intercept_.item()), rel=0.01
    )


def test_features_are_the_references_and_computed_once(model, memes, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hcedge")

    def extract(rows, backbone=model.backbone):
        with open_cache(tmp_path / "cache") as cache:
            return extract_features(rows, backbone, model.preprocessor(), cache)

    def interrupt_second_batch(self, pixels, original=CpuBackend.encode_frames, calls=iter([True, False])):  # noqa: B008
        if not next(calls):
            raise KeyboardInterrupt
        return original(self, pixels)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuBackend, "encode_frames", interrupt_second_batch)
        extract(memes[:40])
    examples = extract(memes[:40])
    assert "16 memes are in the cache, 24 to compute" in caplog.text
    traces = model.reference().trace_many((meme.image, meme.caption) for meme in memes[:40])
    for example, trace in zip(examples, traces, strict=True):
        np.testing.assert_allclose(example.features.image, trace.features.image, atol=1e-4)
        np.testing.assert_allclose(example.features.text, trace.features.text, atol=1e-4)
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "cache", *(tmp_path / "cache").iterdir())] == [0, 0]

    renamed = replace(memes[0], image=shutil.copy(memes[0].image, tmp_path / "other.png"))
    for change, backbone, computed in [
        (lambda: None, model.backbone, 0),
        (lambda: shutil.copy(memes[99].image, renamed.image), model.backbone, 1),
        (lambda: None, load_backbone(str(write_clip(tmp_path / "clip", quick_gelu=False))), 1),
    ]:
        caplog.clear()
        change()
        extract([renamed], backbone)
        assert f"{computed} to compute" in caplog.text


def test_train_goes_on_past_bad_rows_and_repeats_with_its_seed(cli, tiny, memes, write_manifest, tmp_path):
    (tmp_path / "junk.png").write_text("junk")
    manifest = write_manifest([*memes, replace(memes[0], image="gone.png"), replace(memes[1], image="junk.png")])
    options = ("--backbone", tiny / "clip", "--fusion", "cross", "--dim", 4, "--layers", 2)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        result = cli("train", manifest, "-o", tmp_path / name, *options, "--seed", seed, status=1)
        assert "2 of the memes failed" in result.stderr
    a, b, c = (load_model(tmp_path / name) for name in "abc")
    assert a.fingerprint == b.fingerprint != c.fingerprint
    assert (a.head.shape.fused_width, a.head.shape.pre_output) == (16, (4, 4))
    assert str(tiny) not in json.dumps(json.loads((tmp_path / "a" / "model.json").read_text()))


def test_hopeless_training_stops_early(tiny, memes, write_manifest, tmp_path):
    with pytest.raises(ManifestError, match="of each class, and has 0 hateful"):
        train(write_manifest(memes[::2]), tmp_path / "model", backbone="never loaded")
    with pytest.raises(ModelError, match="lower --dim"):
        train(write_manifest(memes), tmp_path / "model", backbone=str(tiny / "clip"), fusion="cross", dim=8192)
    assert not (tmp_path / "model").exists()


def test_training_reads_a_missing_caption_once(model, memes, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(ocr, "read_caption", lambda frames, threads: read.append(1) or "tea")
    rows = [replace(memes[0], caption=None), replace(memes[0], caption="tea")]
    for _ in range(2):
        with open_cache(tmp_path) as cache:
            from_ocr, given = extract_features(rows, model.backbone, model.preprocessor(), cache)
    assert (len(read), from_ocr.features.text.tolist()) == (1, given.features.text.tolist())
