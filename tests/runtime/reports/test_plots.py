import numpy as np
import pytest

from hcedge.reports.plots import BLUE, Marker, line, markers


@pytest.mark.parametrize("seed", range(8))
def test_no_curve_runs_through_a_label(seed):
    random = np.random.default_rng(seed)
    hateful = random.random(300) < np.linspace(1, 0, 300) ** random.uniform(0.5, 3)
    hits = hateful.cumsum()
    roc = ((~hateful).cumsum() / (~hateful).sum(), hits / hits[-1])
    x, y = roc if seed % 2 else (hits / hits[-1], hits / np.arange(1, 301))
    drawn = markers([Marker(x[row], y[row], "0.25", "") for row in range(20, 280, 26)], (x, y))
    corners = np.array([pair.split(",") for pair in line(x, y, BLUE).get("points").split()], float)
    curve = np.linspace(corners[:-1], corners[1:], 100).reshape(-1, 2)
    centres = np.array([(float(text.get("x")), float(text.get("y")) - 4) for text in drawn.iter("text")])
    assert len(centres) >= 5
    assert not (np.abs(curve[:, None] - centres) < (14, 6)).all(axis=2).any()
    assert (np.abs(centres[:, None] - centres) < (28, 12)).all(axis=2).sum() == len(centres)
