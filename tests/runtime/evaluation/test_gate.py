import numpy as np
import pytest

from hcedge.bundle.settings import Output
from hcedge.evaluation.gate import TOLERANCES, judge
from hcedge.reports.tables import measure_rows


def scores(rows=400, flagged=0.4):
    return np.where(np.arange(rows) < rows * flagged, 0.52, 0.48)[:, None]


def verdict(reference, variant, precision="int8", truth=None):
    outputs = [Output(str(index), auxiliary=index > 0) for index in range(reference.shape[1])]
    return judge(
        reference, variant, outputs, truth, precision=precision, tolerances=TOLERANCES[precision], hardware="any"
    )


def flipped(reference, count):
    return np.concatenate([1 - reference[:count], reference[count:]])


def test_fp32_allows_no_single_outlier():
    variant = scores() + 9e-5
    assert verdict(scores(), variant, "fp32").status == "passed"
    variant[7] += 2e-5
    assert verdict(scores(), variant, "fp32").misses == ("max_difference",)


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.002), ("int8", 0.015)])
def test_the_mean_is_a_hard_limit_for_every_output(precision, limit):
    reference = np.tile(scores(), 3)
    assert verdict(reference, reference + 0.99 * limit, precision).status == "passed"
    assert verdict(reference, reference + np.array([0, 1.01 * limit, 0]), precision).misses == ("mean_difference",)


def test_decisions_fail_only_when_the_whole_interval_is_past_the_limit():
    close = verdict(scores(), flipped(scores(), 10))
    assert close.measures["same_decision"].value == 0.975
    assert close.status == "passed"
    verdicts = {row[0]: row[-1] for row in measure_rows(close)}
    assert verdicts["same decision"] == "past the limit, but not conclusively"
    assert verdicts["mean score difference"] == "ok"
    assert verdict(scores(), flipped(scores(), 20)).misses == ("same_decision", "same_when_flagged")


def test_rare_flags_cannot_hide_behind_the_benign_majority():
    reference = scores(2000, flagged=0.01)
    assert verdict(reference, flipped(reference, 10)).misses == ("same_when_flagged",)


def test_a_heavy_tail_fails_though_the_mean_is_small():
    variant = scores()
    variant[:12] += 0.3
    assert verdict(scores(), variant).misses == ("p99_difference",)


def test_a_worse_ranking_fails():
    truth = (np.arange(400) % 2 == 0)[:, None]
    reference = 0.2 + 0.001 * truth
    variant = reference + np.random.default_rng(0).normal(0, 0.001, reference.shape)
    parity = verdict(reference, variant, truth=truth)
    assert parity.misses == ("auroc_drop",)
    assert parity.measures["auroc_drop"].value == pytest.approx(parity.reference.auroc - parity.variant.auroc)


def test_too_few_rows_leave_int8_inconclusive():
    assert [verdict(scores(rows), scores(rows)).status for rows in (99, 100)] == ["inconclusive", "passed"]


def test_nan_never_passes():
    assert verdict(scores(), scores() * np.nan).status == "failed"
