from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import f1_score, roc_auc_score

from hcedge.inference.towers import Features
from hcedge_export import ModelError
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.threads import limited_threads
from hcedge_export.training.blending import add_linear_path
from hcedge_export.training.fitting import _loss, fit_head
from hcedge_export.training.linear import fit_regression
from hcedge_export.training.rows import Rows
from hcedge_export.training.train import default_threshold

WIDTH = 32
SHAPE = HeadShape("align", (WIDTH, 8), (WIDTH, 8), (8,))


def sample(count, seed):
    """Features on very different scales, and a noisy label that is linear in them."""
    rng = np.random.default_rng(seed)
    standard = rng.normal(size=(count, 2 * WIDTH))
    truth = standard.sum(axis=1) + rng.normal(0, 4, count) > 0
    return (3 + standard * np.logspace(-1, 1, 2 * WIDTH)).astype(np.float32), truth[:, None].astype(np.float32)


def rows(features, truth, weights=None):
    return Rows.of([Features(row[None, :WIDTH], row[None, WIDTH:]) for row in features], truth, weights=weights)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_with_few_memes_a_useless_fusion_gives_way_to_the_regression():
    torch.manual_seed(0)
    (x, y), validation, (test_x, test_y) = sample(150, 0), sample(60, 1), sample(2000, 2)
    head = add_linear_path(Head(SHAPE), rows(x, y), rows(*validation), seed=0)
    peer = LogisticRegressionCV(scoring="neg_log_loss").fit((x - x.mean(axis=0)) / x.std(axis=0), y[:, 0])
    expected = roc_auc_score(test_y, peer.decision_function((test_x - x.mean(axis=0)) / x.std(axis=0)))
    assert roc_auc_score(test_y, rows(test_x, test_y).served_logits(head)) > expected - 0.01 > 0.75


def echoing(count, seed, rate=0.5):
    """Rows whose picture and caption each tell the label through noise. The empty caption is unlike any other."""
    rng = np.random.default_rng(seed)
    truth = (rng.random((count, 1)) < rate).astype(np.float32)
    features = (rng.normal(size=(count, 2 * WIDTH)) + 0.25 * truth).astype(np.float32)
    return replace(rows(features, truth), no_caption=torch.tensor([1.5, -2.0]).repeat(WIDTH // 2))


def test_scores_are_calibrated_with_the_empty_caption_and_despite_skewed_validation_memes():
    head, unseen = fit_head(SHAPE, echoing(2000, 0), echoing(200, 1, rate=0.15), seed=0), echoing(5000, 2)
    for form in (unseen, unseen.without_captions()):
        scores, truth = form.main_scores(head)[:, 0], form.main_truth[:, 0]
        assert roc_auc_score(truth, scores) > 0.8
        assert scores.mean() == pytest.approx(truth.mean(), abs=0.03)
        assert np.mean([abs(np.mean(scores[fifth] - truth[fifth])) for fifth in np.split(scores.argsort(), 5)]) < 0.07


def test_the_default_threshold_suits_a_rare_class():
    training, validation, unseen = (echoing(count, count, rate=0.02) for count in (1000, 250, 5000))
    head = fit_head(SHAPE, training, validation, seed=0)
    threshold = default_threshold(training, validation, validation.main_scores(head), "default")
    ours, even = (f1_score(unseen.main_truth, unseen.main_scores(head) >= level) for level in (threshold, 0.5))
    assert ours > max(0.15, even + 0.1)


def test_a_rare_label_borrows_from_related_ones():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2300, 40)).astype(np.float32)
    truth = (features.sum(axis=1, keepdims=True) + rng.normal(0, 3, (2300, 4)) > [0, 0, 0, 14]).astype(np.float32)

    def rare_auroc(labels):
        fit = fit_regression(features[:300], labels[:300], np.ones(300), labels.shape[1], seed=0)
        return roc_auc_score(truth[300:, -1], fit.logits(features[300:])[:, -1])

    assert rare_auroc(truth) > rare_auroc(truth[:, -1:]) + 0.03


def test_unknown_labels_and_a_label_with_one_class_leave_the_regression_finite():
    features, truth = sample(40, 0)
    truth = np.hstack([truth, np.zeros_like(truth), np.full_like(truth, np.nan)])
    logits = fit_regression(features, truth, np.ones(40), 1, seed=0).logits(features)
    assert np.isfinite(logits).all()
    assert (logits[:, 1] < -3).all()


def test_a_weight_counts_as_that_many_copies_in_the_fusions_loss():
    torch.manual_seed(0)
    logits, truth, copies = torch.randn(6, 3), torch.rand(6, 3).round(), torch.tensor([1, 4, 1, 2, 1, 3])
    expected = _loss(logits.repeat_interleave(copies, 0), truth.repeat_interleave(copies, 0), torch.ones(12), main=2)
    assert _loss(logits, truth, copies / copies.float().mean(), main=2) == pytest.approx(expected)


def test_of_two_contradicting_rows_the_heavier_wins():
    features, truth = sample(300, 0)
    weights = np.repeat([1.0, 20.0], 300)
    training, heavier = rows(np.vstack([features] * 2), np.vstack([1 - truth, truth]), weights), rows(features, truth)
    head = fit_head(SHAPE, training, heavier, seed=0)
    assert roc_auc_score(truth, heavier.served_logits(head)) > 0.8
    regression = fit_regression(np.vstack([features] * 2), training.truth.numpy(), weights / 10, 1, seed=0)
    assert roc_auc_score(truth, regression.logits(features)) > 0.8


def test_a_small_head_is_fitted_on_one_thread(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt(torch.get_num_threads())

    monkeypatch.setattr(Head, "project", stop)
    with limited_threads(2), pytest.raises(KeyboardInterrupt, match="1"):
        fit_head(SHAPE, rows(*sample(40, 0)), rows(*sample(40, 1)), seed=0)


def test_a_loss_that_is_not_finite_stops_training():
    features, truth = sample(40, 0)
    features[3, 3] = np.inf
    with pytest.raises(ModelError, match="not a finite number"):
        fit_head(SHAPE, rows(features, truth), rows(*sample(40, 1)), seed=0)
