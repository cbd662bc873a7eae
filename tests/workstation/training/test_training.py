import json
import logging
import shutil
import sys
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_info

from hcedge import Classifier, HcedgeError, Manifest, ManifestError, evaluate
from hcedge.errors import UnreadTextError
from hcedge.host.machine import usable_cores
from hcedge.inference.towers import Features
from hcedge.inputs import ocr
from hcedge_export import ModelError, export, load_model, train
from hcedge_export.drawing import COLOURS
from hcedge_export.features import extraction
from hcedge_export.features.cache import open_cache
from hcedge_export.features.extraction import extract_features
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.folder import read_split
from hcedge_export.model.head import Fusion, HeadShape
from hcedge_export.training.fitting import _Conditioned, fit_head
from hcedge_export.training.platt import Platt
from hcedge_export.training.rows import Rows
from tests.tiny import write_clip


def test_the_head_learns_a_label_that_needs_both_inputs(model, manifest):
    assert evaluate(model.reference(), manifest).auroc > 0.9


def test_scores_come_out_calibrated():
    rng = np.random.default_rng(0)

    mixing = rng.normal(size=(4, 64))  # like CLIP's, these features say each thing many times

    def rows(count):
        image, text = causes = rng.normal(5, 3, (2, count, 1, 4))
        chance = 1 / (1 + np.exp(1.5 - (image - text)[:, 0, 0] / 3))
        return Rows.of(
            list(map(Features, *(causes @ mixing).astype(np.float32))), (rng.random(count) < chance)[:, None]
        ), chance

    head = fit_head(HeadShape("align", (64, 64), (64, 64), (64,)), rows(2000)[0], rows(2000)[0], seed=0)
    unseen, chance = rows(1000)
    scores = unseen.served_logits(head).sigmoid().numpy()[:, 0]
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

    def interrupt_second_batch(backend, pixels, original=extraction.encode_frames, calls=iter([True, False])):  # noqa: B008
        if not next(calls):
            raise KeyboardInterrupt
        return original(backend, pixels)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(extraction, "encode_frames", interrupt_second_batch)
        extract(memes[:40])
    examples = extract(memes[:40])
    assert "16 memes are in the cache, 24 to compute" in caplog.text
    inferences = model.reference().infer_many((meme.image, meme.caption) for meme in memes[:40])
    for example, inference in zip(examples, inferences, strict=True):
        np.testing.assert_allclose(example.features.image, inference.features.image, atol=1e-4)
        np.testing.assert_allclose(example.features.text, inference.features.text, atol=1e-4)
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
    monkeypatch.setattr(ocr.CaptionReader, "read", lambda *_, **__: read.append(1) or "tea")
    rows = [replace(memes[0], caption=None), replace(memes[0], caption="tea")]
    for _ in range(2):
        with open_cache(tmp_path) as cache:
            from_ocr, given = extract_features(rows, model.backbone, model.preprocessor(), cache)
    assert (len(read), from_ocr.features.text.tolist()) == (1, given.features.text.tolist())
    monkeypatch.setattr(ocr, "reader_version", lambda scripts: "another reader")
    with open_cache(tmp_path) as cache:
        extract_features(rows, model.backbone, model.preprocessor(), cache)
    assert len(read) == 2


def colour_of(meme):
    return next(colour for colour in COLOURS if colour in meme.caption)


@pytest.mark.parametrize("fusion", get_args(Fusion))
def test_the_default_recipes_scalings_fold_away(fusion):
    torch.manual_seed(0)
    ones = torch.ones(50)
    rows = Rows(3 + 2 * torch.randn(50, 6), torch.randn(50, 5) - 1, ones.long(), torch.rand(50, 2).round(), ones)
    learner = _Conditioned(HeadShape(fusion, (6, 8, 8), (5, 8, 8), (8,), 2), rows).eval()
    head = learner.folded([(slice(1), Platt(2, 0.5, 0))])
    expected = rows.served_logits(learner) * torch.tensor([2, 1]) + torch.tensor([0.5, 0])
    torch.testing.assert_close(rows.served_logits(head), expected)


def test_the_paper_recipe_truncates_and_keeps_its_threshold(tiny, training_manifest, tmp_path):
    train(
        training_manifest, tmp_path / "model", backbone=str(tiny / "clip"), recipe="paper", projection_layers=2, dim=16
    )
    model = load_model(tmp_path / "model")
    assert (model.preprocessing.long_captions, model.outputs[0].threshold) == ("truncate", 0.5)
    assert model.head.shape.image_projection == (64, 16, 16)
    assert (model.head.shape.linear, model.preprocessing.find_views) == (False, False)


def test_the_default_recipe_finds_views_and_has_a_linear_path(model):
    assert (model.head.shape.linear, model.preprocessing.find_views) == (True, True)


def test_an_unreachable_target_keeps_the_model_with_the_nearest_threshold(tiny, memes, write_manifest, tmp_path):
    contradictory = write_manifest(
        [*memes[:10], *(replace(meme, label=1 - meme.label) for meme in memes[:10])], "v.jsonl"
    )
    options = {
        "backbone": str(tiny / "clip"),
        "dim": 4,
        "recipe": "paper",
        "threshold": "precision=0.6",
        "prevalence": 0.5,
    }
    result = train(write_manifest(memes), tmp_path / "model", val=contradictory, **options)
    assert "precision of 0.5" in result.missed_target
    reference = load_model(tmp_path / "model").reference()
    assert (reference.identity, reference.outputs[0].threshold) == (
        result.validation.model,
        result.validation.threshold,
    )


def test_threads_limit_every_library_while_training_runs(tiny, manifest, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt(
            {usable_cores(), torch.get_num_threads(), *(p["num_threads"] for p in threadpool_info())}
        )

    before = torch.get_num_threads()
    monkeypatch.setattr(sys.modules[train.__module__], "load_backbone", stop)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(manifest, tmp_path / "model", threads=1)
    assert (caught.value.args[0], torch.get_num_threads()) == ({1}, before)


def test_an_operating_point_is_met_on_validation_and_reaches_the_bundle(
    tiny, training_manifest, manifest, write_manifest, tmp_path
):
    options = {"backbone": str(tiny / "clip"), "dim": 32, "threshold": "precision=0.95", "prevalence": 0.5}
    threshold = train(training_manifest, tmp_path / "model", val=manifest, **options).validation.threshold
    export(tmp_path / "model", tmp_path / "bundle", precisions=["fp32"])
    report = evaluate(Classifier(tmp_path / "bundle"), manifest)
    assert report.threshold == threshold != 0.5
    assert (report.prevalence, report.traffic.precision >= 0.95, report.seen_in_training) == (0.5, True, 0)
    for predictor in (Classifier(tmp_path / "bundle"), load_model(tmp_path / "model").reference()):
        assert evaluate(predictor, write_manifest(list(Manifest(training_manifest))[:8])).seen_in_training == 8


def test_export_meets_a_target_at_the_prevalence_and_refuses_it_without(cli, tiny, manifest, tmp_path):
    command = ("export", tiny / "model", "-o", tmp_path / "b", "--check", manifest.path, "--precision", "fp32")
    assert "--prevalence" in cli(*command, "--threshold", "flag_rate=0.1", status=2).stderr
    assert "needs 300" in cli(*command, "--threshold", "fpr=0.01", status=2).stderr
    cli(*command, "--threshold", "flag_rate=0.1", "--prevalence", 0.2, "--no-ocr", "--target", "cpu")
    traffic = evaluate(Classifier(tmp_path / "b"), manifest).traffic
    assert (traffic.prevalence, 0.08 < traffic.flag_rate < 0.1001) == (0.2, True)


def test_train_tells_of_a_threshold_that_flags_nothing_and_export_takes_it(tiny, manifest, tmp_path, caplog):
    result = train(manifest, tmp_path / "model", backbone=str(tiny / "clip"), dim=4, recipe="paper", threshold=0.999)
    assert "flags 0.0%" in result.missed_target
    export(tmp_path / "model", tmp_path / "bundle", check=manifest, precisions=["fp32"], targets=["cpu"], ocr=False)
    assert caplog.text.count("flags 0.0%") == 2


def test_train_reads_the_review_pages_download(tiny, manifest, memes, write_manifest, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise UnreadTextError("the lettering cannot be read")

    monkeypatch.setattr(ocr.CaptionReader, "read", refuse)
    relabelled = {"id": 1, "img": memes[0].image, "text": memes[0].caption, "label": 1 - memes[0].label}
    unread = {"id": "new.png", "img": next(iter(Manifest(tiny / "data/train.jsonl"))).image, "label": 1}
    options = {"val": manifest, "backbone": str(tiny / "clip"), "dim": 4, "recipe": "paper", "cache": tmp_path}
    result = train([manifest, write_manifest([relabelled, unread])], tmp_path / "model", **options)
    assert (result.corrections, result.rows, result.failures) == (1, len(memes) + 1, [])


def test_wrong_calls_are_refused_before_the_backbone_loads(manifest, memes, write_manifest, tmp_path):
    with pytest.raises(HcedgeError, match="--prevalence"):
        train(manifest, tmp_path / "model", backbone="never loaded", threshold="precision=0.9")
    moved = write_manifest([replace(meme, image=meme.image.name) for meme in memes])
    with pytest.raises(ManifestError, match="--image-root"):
        train(moved, tmp_path / "model", backbone="never loaded")


def test_multi_label_from_training_to_parity(cli, tiny, training_manifest, write_manifest, tmp_path):
    def rows(memes, *more):
        names = ([colour_of(meme), *["wrong"] * meme.label, *more] for meme in memes)
        return [{"img": m.image, "text": m.caption, "labels": n} for m, n in zip(memes, names, strict=True)]

    memes = list(Manifest(training_manifest))
    first, second = write_manifest(rows(memes[:200]), "a.jsonl"), write_manifest(rows(memes[200:]), "b.jsonl")
    cli("train", first, second, "--val", second, "-o", tmp_path / "model", "--backbone", tiny / "clip", "--dim", 32)
    cli("export", tmp_path / "model", "-o", tmp_path / "bundle", "--data", first, "--check", second, "--target", "cpu")
    result = Classifier(tmp_path / "bundle").predict(memes[0].image, memes[0].caption)
    assert (list(result.scores), result.score) == (sorted([*COLOURS, "wrong"]), max(result.scores.values()))
    assert json.loads(cli("eval", tmp_path / "bundle", second, "--json").stdout)["micro_f1"] > 0.8
    for saved in ("scores.jsonl", "scores.csv"):
        cli("predict", tmp_path / "model", second, "-o", tmp_path / saved)
        cli("parity", tmp_path / "bundle", second, "--reference", tmp_path / saved, "--precision", "fp32")
    unknown = write_manifest(rows(memes[:2], "purple"))
    assert "line 1: the model has no label 'purple'" in cli("eval", tmp_path / "bundle", unknown, status=2).stderr


def test_fine_grained_labels_become_auxiliary_outputs(tiny, training_manifest, memes, write_manifest, tmp_path):
    rows = [
        {"img": meme.image, "text": meme.caption, "gold_hate": ["hateful" if meme.label else "not_hateful"]}
        | (
            {"gold_pc": ["red" if "red" in meme.caption else "pc_empty"], "gold_attack": ["attack_empty"]}
            if row % 7
            else {}
        )
        for row, meme in enumerate(Manifest(training_manifest))
    ]
    train(write_manifest(rows, "train.json"), tmp_path / "model", backbone=str(tiny / "clip"), dim=32)
    results = list(load_model(tmp_path / "model").reference().predict_many((m.image, m.caption) for m in memes))
    assert all((r.score, r.label) == (r.scores["hateful"], r.labels["hateful"]) for r in results)
    assert list(results[0].scores) == ["hateful", "pc.red"]
    assert np.mean([r.labels["pc.red"] == ("red" in m.caption) for r, m in zip(results, memes, strict=True)]) > 0.9


def test_the_split_is_saved_and_kept_as_the_data_grows(tiny, training_manifest, write_manifest, tmp_path):
    memes = [replace(meme, caption=f"{meme.caption} {row}") for row, meme in enumerate(Manifest(training_manifest))]
    options = {"backbone": str(tiny / "clip"), "dim": 4, "recipe": "paper"}
    result = train(write_manifest(memes[:200]), tmp_path / "model", **options)
    before = read_split(tmp_path / "model")
    assert (len(before), sum(result.leaks.values())) == (200, 0)
    bridges = [replace(memes[row], caption=memes[row + 2].caption) for row in range(0, 100, 2)]
    result = train(write_manifest(memes + bridges), tmp_path / "model", overwrite=True, **options)
    assert before.items() < read_split(tmp_path / "model").items()
    assert result.leaks["image"] + result.leaks["caption"] > 0
