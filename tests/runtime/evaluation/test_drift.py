from dataclasses import replace

import numpy as np
import pytest

from hcedge import InputError, UnreadTextError
from hcedge.bundle.baseline import measure_baseline
from hcedge.evaluation.drift import DriftMonitor
from hcedge.inference.prediction import FailedPrediction, Prediction
from hcedge.inference.predictor import Inference
from hcedge.inference.towers import Features

WIDTH = 200
PASSED = Prediction(0.1, 0, {}, {}, 1, 0, 0, None, None, "model")


def features(seed, count, shift=0.0):
    """Rows lie at a distance of about 1 from their mean, which `shift` moves sideways."""
    rows = np.random.default_rng(seed).normal(size=(count, WIDTH)) / WIDTH**0.5
    return (rows + np.array([5, shift] + [0] * (WIDTH - 2))).astype(np.float32)


BASELINE = measure_baseline(features(0, 100), features(1, 100), np.arange(100) < 30)


def observe(monitor, image, text, label=0):
    for row in zip(image[:, None], text[:, None], strict=True):
        monitor.observe(Inference(replace(PASSED, label=label), Features(*row)))
    return monitor.read()


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("count", [30, 300])
def test_chance_is_no_drift_and_a_shift_is_measured_in_the_tower_that_has_it(count, window):
    drift = observe(DriftMonitor(BASELINE, window), features(2, count), features(3, count, shift=0.6))
    assert drift.image_distance < 0.1
    assert drift.distance == drift.text_distance == pytest.approx(0.6, abs=0.06)
    assert drift.drifted


def test_old_memes_fade_from_a_window_and_stay_without_one():
    for window, expected in [(50, (0, 0)), (None, (0.5, 0.5))]:
        monitor = DriftMonitor(BASELINE, window)
        assert observe(monitor, features(2, 200, shift=1), features(3, 200), label=1).drifted
        drift = observe(monitor, features(4, 200), features(5, 200))
        assert (drift.distance, drift.flag_rate) == pytest.approx(expected, abs=0.09)
        assert drift.drifted == (window is None)


def test_only_unread_text_counts_among_failures():
    monitor = DriftMonitor(BASELINE, None)
    assert (monitor.read().flag_rate, monitor.read().unread_share) == (None, None)
    for error in (UnreadTextError("unread"), InputError("damaged")):
        monitor.observe(Inference(FailedPrediction(error)))
    drift = observe(monitor, features(2, 3), features(3, 3), label=1)
    assert (drift.memes, drift.unread_share, drift.flag_rate, drift.baseline_flag_rate) == (4, 0.25, 1, 0.3)
    assert drift.distance is None


def test_too_few_export_memes_give_no_baseline_and_then_only_rates():
    baseline = measure_baseline(features(0, 19), features(1, 19), np.zeros(19, bool))
    drift = observe(DriftMonitor(baseline), features(2, 40), features(3, 40))
    assert (baseline, drift.distance, drift.drifted, drift.flag_rate) == (None, None, False, 0)


def test_a_bundles_own_memes_have_not_drifted_and_other_captions_have(fp32, memes):
    for caption, drifted in [(None, False), ("minutes of the parish council, page two", True)]:
        monitor = DriftMonitor(fp32.bundle.baseline)
        for inference in fp32.infer_many((meme.image, caption or meme.caption) for meme in memes[:60]):
            monitor.observe(inference)
        assert monitor.read().drifted == drifted
