import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from hcedge.intervals import quantile_interval, wilson
from hcedge.metrics import Confusion, auroc, best_f1_threshold

ROWS = st.lists(st.tuples(st.booleans(), st.integers(0, 8)), min_size=1, max_size=40).map(
    lambda rows: (np.array([truth for truth, _ in rows]), np.array([score / 8 for _, score in rows]))
)


@given(ROWS)
def test_metrics_equal_scikit_learns(rows):
    truth, scores = rows
    flagged = scores >= 0.5
    confusion = Confusion.count(truth, flagged)
    assert confusion == Confusion(*metrics.confusion_matrix(truth, flagged, labels=[False, True]).ravel())
    assert confusion.accuracy == pytest.approx(metrics.accuracy_score(truth, flagged))
    assert confusion.weighted_f1 == pytest.approx(metrics.f1_score(truth, flagged, average="weighted", zero_division=0))
    expected = metrics.roc_auc_score(truth, scores) if 0 < truth.mean() < 1 else None
    assert auroc(truth, scores) == pytest.approx(expected)


@given(ROWS)
def test_no_threshold_has_a_better_f1(rows):
    truth, scores = rows
    f1 = [metrics.f1_score(truth, scores >= t, zero_division=0) for t in (best_f1_threshold(*rows), *set(scores))]
    assert f1[0] == pytest.approx(max(f1))


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (351, 354), (354, 354)])
def test_wilson_equals_scipys(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_quantile_interval_covers_the_true_quantile():
    samples = np.random.default_rng(0).random((400, 500))
    covered = [low <= 0.99 <= high for low, high in (quantile_interval(sample, 0.99) for sample in samples)]
    assert np.mean(covered) >= 0.95
