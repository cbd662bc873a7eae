import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hcedge import Classifier, HcedgeError, evaluate
from hcedge.errors import UnreadTextError
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge.evaluation.traffic import measure_traffic
from hcedge.inputs import ocr

FP32 = ("--device", "cpu", "--precision", "fp32")


def labelled(hateful, others, seed=0):
    truth = np.repeat([True, False], [hateful, others])[:, None]
    return truth, 1 / (1 + np.exp(-np.random.default_rng(seed).normal(3 * truth - 1.5)))


@pytest.mark.parametrize("prevalence", [0.01, 0.2])
def test_the_figures_equal_a_count_on_a_mix_with_that_prevalence(prevalence):
    truth, scores = (column[:, 0] for column in labelled(200, 100))
    unscored = np.arange(300) % 10 == 0
    flagged = (scores > 0.5) & ~unscored
    copies = np.where(truth, round(100 * prevalence), round(200 * (1 - prevalence)))
    found = measure_traffic(truth, flagged, unscored, prevalence)
    truth, flagged, unscored = (np.repeat(column, copies) for column in (truth, flagged, unscored))
    assert (found.precision, found.recall, found.flag_rate) == pytest.approx(
        (truth[flagged].mean(), flagged[truth].mean(), flagged.mean())
    )
    assert (found.false_flags_per_1000, found.reviews_per_1000) == pytest.approx(
        (1000 * np.mean(flagged & ~truth), 1000 * np.mean(flagged | unscored))
    )


@pytest.mark.parametrize("false_rate", [0.003, 0.1])
def test_the_interval_covers_the_true_precision_even_if_few_false_flags_are_seen(false_rate):
    random, truth = np.random.default_rng(0), np.arange(400) < 150
    true = 0.01 * 0.4 / (0.01 * 0.4 + 0.99 * false_rate)
    flags = random.random((200, 400)) < np.where(truth, 0.4, false_rate)
    intervals = [measure_traffic(truth, flagged, flagged, 0.01).intervals["precision"] for flagged in flags]
    assert 0.91 < np.mean([low <= true <= high for low, high in intervals]) < 1


@pytest.mark.parametrize("text", ["precision=0.3", "flag_rate=0.02"])
def test_a_target_holds_in_fresh_traffic_and_needs_its_prevalence(text):
    with pytest.raises(HcedgeError, match="--prevalence"):
        OperatingPoint.parse(text)
    point = OperatingPoint.parse(text, 0.01)
    threshold, miss = point.meet(*labelled(20_000, 30_000))
    truth, scores = labelled(2_000, 198_000, seed=1)
    reached = truth[scores >= threshold].mean() if point.kind == "precision" else np.mean(scores >= threshold)
    assert (reached, miss) == (pytest.approx(point.value, rel=0.1), None)


@pytest.mark.parametrize(
    ("text", "needed"),
    [("fpr=0.01", "300"), ("recall=0.995", "600"), ("flag_rate=0.005", "594"), ("precision=0.9", r"[\d,]{5,}")],
)
def test_a_target_that_the_memes_cannot_support_says_how_many_it_needs(text, needed):
    with pytest.raises(HcedgeError, match=f"on (91 harmless|60 hateful) memes: it needs {needed} to be confirmed"):
        raise HcedgeError(OperatingPoint.parse(text, 0.01).meet(*labelled(60, 91)).miss)


@pytest.mark.parametrize(("others", "warns"), [(100, True), (299, True), (300, False)])
def test_a_target_that_is_measured_only_roughly_gets_a_warning(others, warns, caplog):
    assert OperatingPoint.parse("fpr=0.01").meet(*labelled(60, others)).miss is None
    assert ("needs 300" in caplog.text) == warns


def test_eval_names_both_shares_unless_it_is_given_one(cli, bundle, manifest):
    plain = cli("eval", bundle, manifest.path, *FP32).stdout
    assert all(title in plain for title in ("these memes, 50% hateful", "if 1% hateful", "precision here"))
    given = cli("eval", bundle, manifest.path, *FP32, "--prevalence", 0.02).stdout
    assert ("precision at 2%" in given, "precision here" in given) == (True, False)
    assert "--prevalence" in cli("eval", bundle, manifest.path, "--threshold", "precision=0.5", status=2).stderr


def test_a_target_gives_the_report_of_its_threshold(bundle, fp32, manifest):
    report = evaluate(fp32, manifest, threshold="recall=0.5")
    assert report.confusion.true_positives == 30
    fixed = evaluate(Classifier(bundle, "cpu", "fp32", threshold=report.threshold), manifest)
    assert (report.model, report.traffic, report.threshold_note) == (fixed.model, fixed.traffic, fixed.threshold_note)


def test_ordinary_uploads_are_negatives_and_their_refusals_are_reviewed(
    cli, bundle, fp32, memes, write_manifest, tmp_path, monkeypatch
):
    def refuse(*_, **__):
        raise UnreadTextError("the lettering cannot be read")

    monkeypatch.setattr(ocr.CaptionReader, "read", refuse)
    (folder := tmp_path / "ordinary").mkdir()
    for row, meme in enumerate(memes[:20:2]):
        shutil.copy(meme.image, folder / f"{row}.png")
    pictures = [fp32.predict(meme.image, "").score for meme in memes[:20:2]]
    threshold = np.median(pictures)
    options = ("--benign", folder, "--threshold", threshold, "--prevalence", 0.1, "--json")
    report = json.loads(cli("eval", bundle, write_manifest(memes[:20]), *FP32, *options).stdout)
    assert report["benign"]["flagged"] == [f"{row}.png" for row in range(10) if pictures[row] > threshold]
    assert (len(report["benign"]["refused"]), report["failures"]) == (5, [])
    traffic, false_flags = report["traffic"], report["confusion"]["false_positives"]
    assert traffic["false_flags_per_1000"] == pytest.approx(900 * false_flags / 20)
    assert traffic["reviews_per_1000"] == pytest.approx(1000 * traffic["flag_rate"] + 900 * 5 / 20)
    lowest = report["thresholds"][0]
    assert lowest["threshold"] < min(pictures)
    assert lowest["traffic"]["reviews_per_1000"] == pytest.approx(1000 * lowest["traffic"]["flag_rate"])


def test_a_metric_under_its_floor_has_its_own_exit_status(cli, bundle, memes, write_manifest):
    command = ("eval", bundle, write_manifest([replace(meme, label=1 - meme.label) for meme in memes[:20]]), *FP32)
    cli(*command, "--floor", "auroc=0")
    assert "its floor is 0.5" in cli(*command, "--floor", "auroc=0.5", status=5).stderr
    assert "undefined" in cli(*command, "--floor", "micro_f1=0", status=5).stderr
    for wrong in ("auroc=90", "precision=0.5", "aurok=0.5"):
        cli(*command, "--floor", wrong, status=2)


def test_a_wrong_image_folder_is_named_before_the_model_loads(cli, memes, write_manifest, tmp_path):
    moved = write_manifest([replace(meme, image=meme.image.name) for meme in memes])
    assert "--image-root" in cli("eval", tmp_path, moved, status=2).stderr
