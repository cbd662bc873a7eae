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


@pytest.mark.parametrize("share", [0.5, 0.05])
def test_flipped_labels_are_doubted_most_even_where_a_fit_could_learn_them_by_heart(share):
    features, labels = draw(400, 500, share, 0.5)
    flipped = [*np.flatnonzero(labels)[:2], *np.flatnonzero(~labels)[:2]]
    labels[flipped] ^= True
    found = doubts.doubts(list(features), labels)
    assert set(np.argsort(-found)[:4]) == set(flipped)
    assert np.median(found) < 0.05


@pytest.mark.parametrize(
    "features", [np.zeros((60, 4)), np.arange(60)[:, None] % 2 * np.ones(4), draw(60, 300, 0.5, 0)[0]]
)
def test_doubts_are_probabilities_whatever_the_features(features):
    found = doubts.doubts(list(features), np.arange(60) % 2 == 0)
    assert np.all((found >= 0) & (found <= 1))
