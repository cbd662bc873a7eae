import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from hcedge import HcedgeError
from hcedge.bundle.settings import HATEFUL, Output
from hcedge.evaluation.figures import LabelledScores, differences, figures
from hcedge.evaluation.intervals import quantile_interval, wilson
from hcedge.evaluation.metrics import classes, summary
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge.reports.tables import percent_range

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn's, about absent classes


def tables(outputs):
    """Few distinct scores and few rows, so that ties and absent classes are common."""
    cells = st.lists(st.tuples(st.booleans(), st.integers(0, 8)), min_size=outputs, max_size=outputs)
    return st.lists(cells, min_size=1, max_size=30).map(np.array).map(lambda x: (x[..., 0] == 1, x[..., 1] / 8))


@given(tables(1) | tables(3))
def test_metrics_equal_scikit_learns(table):
    truth, scores = table
    binary = truth.shape[1] == 1
    y, flagged = (x[:, 0] if binary else x for x in (truth, scores >= 0.5))
    columns = list(zip(truth.T, scores.T, strict=True))
    ranked = {
        "auroc": [metrics.roc_auc_score(t, s) for t, s in columns if 0 < t.mean() < 1],
        "average_precision": [metrics.average_precision_score(t, s) for t, s in columns if t.any()],
    }
    averages = ("weighted", "macro") if binary else ("weighted", "macro", "micro")
    expected = {
        "accuracy": metrics.accuracy_score(y, flagged),
        **{f"{kind}_f1": metrics.f1_score(y, flagged, average=kind, zero_division=0) for kind in averages},
        **{name: np.mean(values) if values else None for name, values in ranked.items()},
    }
    assert summary(truth, scores, scores >= 0.5) == pytest.approx(expected)
    each = metrics.precision_recall_fscore_support(y, flagged, labels=[0, 1] if binary else None, zero_division=0)
    ours = [(c.precision, c.recall, c.f1, c.support) for c in classes(truth, scores >= 0.5)]
    np.testing.assert_allclose(ours, np.transpose(each))


@given(tables(1), st.sampled_from(["f1", "precision=0.7", "fpr=0.25", "fpr=0"]))
def test_no_threshold_beats_the_chosen_operating_point(table, text):
    truth, scores = table[0][:, 0], table[1][:, 0]
    assume(0 < truth.mean() < 1)
    point = OperatingPoint.parse(text, truth.mean())

    def merit(threshold):
        flagged = scores >= threshold
        if text == "f1":
            return metrics.f1_score(truth, flagged)
        met = (
            metrics.precision_score(truth, flagged) >= 0.7
            if "precision" in text
            else flagged[~truth].mean() <= point.value
        )
        return metrics.recall_score(truth, flagged) * met

    best, choice = max(map(merit, set(scores))), point.meet(*table)
    assert merit(choice.threshold) == pytest.approx(best)
    assert best or choice.miss


@given(tables(1), st.sampled_from([0, 0.3, 0.9, 1]))
def test_a_recall_target_is_met_with_the_fewest_flags(table, target):
    truth, scores = table[0][:, 0], table[1][:, 0]
    assume(0 < truth.mean() < 1)
    enough = [level for level in set(scores) if metrics.recall_score(truth, scores >= level) >= target]
    assert np.array_equal(scores >= OperatingPoint("recall", target).meet(*table).threshold, scores >= max(enough))


@given(st.sampled_from([1, 3]).flatmap(tables), st.sampled_from([0.1, 0.5, 1]))
def test_a_flag_rate_target_counts_memes_and_needs_no_labels(table, target):
    point, highest = OperatingPoint.parse(f"flag_rate={target}", 0.01), table[1].max(axis=1)
    within = [rate for level in set(highest) if (rate := np.mean(highest >= level)) <= target]
    assume(within)
    assert np.mean(highest >= point.meet(None, table[1]).threshold) == max(within)


@pytest.mark.parametrize(
    ("text", "flags", "reachable"),
    [
        ("precision=0.9", 3, "precision of 0.667"),
        ("fpr=0.1", 3, "rate of 0.333"),
        ("flag_rate=0.1", 1, "rate of 0.167"),
    ],
)
def test_an_unreachable_target_says_what_is_reachable(text, flags, reachable):
    truth, scores = np.array([0, 1, 1, 0, 0, 1], bool)[:, None], np.linspace(0.9, 0.1, 6)[:, None]
    choice = OperatingPoint.parse(text, 0.5).meet(truth.repeat(50, axis=0), scores.repeat(50, axis=0))
    assert (reachable in choice.miss, np.sum(scores >= choice.threshold)) == (True, flags)


@pytest.mark.parametrize(("memes", "labels"), [(5, 1), (5, 3), (3000, 1)])
@pytest.mark.parametrize("hits", [False, True])
def test_no_interval_is_a_single_point_when_all_or_none_are_hits(memes, labels, hits):
    truth = np.indices((memes, labels)).sum(axis=0) % 2 == 0
    found = figures(LabelledScores.of((Output("label"),) * labels, truth, (truth == hits).astype(float)))
    assert all(low < high for low, high in found.intervals.values())
    assert len(set(percent_range(found.intervals["accuracy"]).split(" to "))) == 2
    expected = stats.binomtest(memes * hits, memes).proportion_ci(method="wilson")
    assert found.intervals["accuracy"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("text", ["50", "nan", "accuracy=0.9", "fpr", "precision=90", ""])
def test_an_unknown_operating_point_is_refused(text):
    with pytest.raises(HcedgeError, match="precision=X"):
        OperatingPoint.parse(text)


def test_bootstrap_intervals_agree_with_scipys_and_pairing_narrows_them():
    rng = np.random.default_rng(0)
    truth = rng.random((300, 1)) < 0.4
    scores = (0.3 * truth + rng.random((300, 1))) / 1.3
    new, old = (LabelledScores.of((HATEFUL,), truth, s) for s in (scores, scores + rng.normal(0, 0.02, scores.shape)))
    expected = stats.bootstrap(
        (truth[:, 0], scores[:, 0]), metrics.roc_auc_score, paired=True, method="percentile", n_resamples=500, rng=rng
    )
    interval = figures(new).intervals["auroc"]
    assert interval == pytest.approx(tuple(expected.confidence_interval), abs=0.01)
    change = differences(new, old)["auroc"]
    assert change.difference == pytest.approx(change.new - change.old)
    assert 0 < np.ptp(change.interval) < np.ptp(interval) / 4


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (351, 354), (354, 354)])
def test_wilson_equals_scipys(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_quantile_interval_covers_the_true_quantile():
    samples = np.random.default_rng(0).random((400, 500))
    covered = [low <= 0.99 <= high for low, high in (quantile_interval(sample, 0.99) for sample in samples)]
    assert np.mean(covered) >= 0.95
