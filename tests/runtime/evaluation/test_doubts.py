"""The search for wrong labels, against refitting with scikit-learn."""

import numpy as np
import pytest

from hcedge.evaluation import doubts


def draw(memes, width, share, gap):
    random = np.random.default_rng(0)
    labels = random.random(memes) < share
    return random.normal(size=(memes, width)) + gap * labels[:, None], labels


@pytest.mark.parametrize("width", [5, 60])
def test_the_closed_form_equals_refitting_without_each_meme(monkeypatch, width):
    linear = pytest.importorskip("sklearn.linear_model")
    selection = pytest.importorskip("sklearn.model_selection")
    monkeypatch.setattr(doubts, "_PENALTIES", np.array([0.3]))
    features, labels = draw(40, width, 0.4, 1)
    standard = (features - features.mean(axis=0)) / features.std(axis=0)
    refitted = selection.cross_val_predict(linear.Ridge(0.3 * width), standard, 1.0 * labels, cv=len(labels))
    assert doubts.leave_one_out(features, labels) == pytest.approx(refitted)


@pytest.mark.parametrize("share", [0.5, 0.08])
def test_flipped_labels_are_doubted_most_even_where_a_fit_could_learn_them_by_heart(share):
    features, labels = draw(400, 500, share, 0.5)
    flipped = [*np.flatnonzero(labels)[:2], *np.flatnonzero(~labels)[:2]]
    labels[flipped] ^= True
    found = doubts.doubts(list(features), labels)
    assert set(np.argsort(-found)[:4]) == set(flipped)
    assert np.median(found) < 0.05


def test_labels_that_the_features_say_nothing_about_are_not_judged():
    labels = np.arange(60) % 2 == 0
    assert doubts.doubts(list(np.zeros((60, 4))), labels) is None
    assert doubts.doubts(list(np.repeat(draw(30, 300, 0.5, 0)[0], 2, axis=0)), labels) is None


def test_no_label_is_doubted_if_the_features_tell_them_all():
    labels = np.arange(60) % 2 == 0
    assert doubts.doubts(list(labels[:, None] * np.ones(4)), labels).max() < 0.01
