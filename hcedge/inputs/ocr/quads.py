"""The boxes around lines of text, which may be tilted, and the order in which a person reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]  # [..., (x, y)], in pixels of the frame

SEVERAL_WORDS = 3
"""A box that is longer than this, in its own heights, is likely to hold more than one word."""


@dataclass(frozen=True, eq=False)
class Quad:
    """A parallelogram. `across` runs along the text from its top left corner `origin`, and `down` to its foot."""

    origin: Points
    across: Points
    down: Points
    certainty: float = 0
    """The detector's mean probability that this is text."""

    @classmethod
    def upright(cls, left: float, top: float, right: float, bottom: float) -> "Quad":
        return cls(np.array([left, top], float), np.array([right - left, 0.0]), np.array([0.0, bottom - top]))

    @cached_property
    def width(self) -> float:
        return math.hypot(*self.across)

    @cached_property
    def height(self) -> float:
        return math.hypot(*self.down)

    @property
    def thickness(self) -> float:
        """The size of the lettering, whichever way it runs."""
        return min(self.width, self.height)

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def length(self) -> float:
        """The width in units of the height. Latin type has about two and a half characters in each."""
        return self.width / self.height

    @property
    def is_sideways(self) -> bool:
        return bool(abs(self.across[1]) > abs(self.across[0]))

    @cached_property
    def corners(self) -> Points:
        right = self.origin + self.across
        return np.array([self.origin, right, right + self.down, self.origin + self.down])

    def turned(self, quarters: int) -> "Quad":
        """The same area, for text that is turned clockwise by so many quarter turns."""
        origin, right, _, foot = np.roll(self.corners, -quarters, axis=0)
        return Quad(origin, right - origin, foot - origin, self.certainty)

    def part(self, start: float, end: float) -> "Quad":
        """The stretch between two shares of the width."""
        return replace(self, origin=self.origin + start * self.across, across=(end - start) * self.across)

    def grown(self, along: float, above: float) -> "Quad":
        """With `along` pixels more at each end, and `above` pixels more at the top and at the foot."""
        across, down = self.across * along / self.width, self.down * above / self.height
        return Quad(self.origin - across - down, self.across + 2 * across, self.down + 2 * down, self.certainty)


def shares_inside(boxes: Sequence[Quad], others: Sequence[Quad]) -> NDArray[np.float64]:
    """[boxes, others]: how much of each box lies in each other box, judged by their upright bounds."""
    if not (boxes and others):
        return np.zeros((len(boxes), len(others)))
    ours, theirs = (np.array([box.corners for box in group]) for group in (boxes, others))
    low, high = ours.min(axis=1)[:, None], ours.max(axis=1)[:, None]
    common = (np.minimum(high, theirs.max(axis=1)) - np.maximum(low, theirs.min(axis=1))).clip(min=0)
    return np.asarray(common.prod(axis=2) / (high - low).prod(axis=2))


def reading_order(boxes: Sequence[Quad], *, right_to_left: bool = False) -> list[int]:
    """Order the boxes by cutting the page at its widest gap, again and again (XY-cut).

    This keeps the text of one panel together, apart from that of the panel beside it. The page is first turned so
    that most of its text is upright.
    """
    if not boxes:
        return []
    x, y = np.sum([box.across for box in boxes], axis=0)
    x, y = (math.copysign(1, x), 0) if abs(x) >= abs(y) else (0, math.copysign(1, y))
    corners = np.array([box.corners for box in boxes]) @ np.array([[x, -y], [y, x]]) * (-1 if right_to_left else 1, 1)
    heights, lengths = np.array([(box.thickness, box.length) for box in boxes]).T
    # Boxes have margins, so neighbours overlap until they are trimmed.
    margins = heights[:, None] * (0.45, 0.25)
    low, high = corners.min(axis=1) + margins, corners.max(axis=1) - margins
    ordered: list[int] = []
    waiting = [np.arange(len(boxes))]
    while waiting:
        group = waiting.pop()
        (gutter, columns), (leading, rows) = (_widest_gap(group, low[:, axis], high[:, axis]) for axis in (0, 1))
        # A gap between two stacks of lines is a gutter, however narrow. Any other may be a space between words.
        is_gutter = gutter > 0 and all(np.count_nonzero(lengths[side] > SEVERAL_WORDS) > 1 for side in columns)
        gutter += heights[group].mean() * (1 if is_gutter else -1.15)
        if max(gutter, leading) > 0:
            waiting += reversed(columns if gutter > leading else rows)
        else:
            ordered += group[low[group, 0].argsort(kind="stable")].tolist()
    return ordered


def _widest_gap(group: Any, low: Points, high: Points) -> tuple[float, Sequence[Any]]:
    if len(group) < 2:
        return 0.0, []
    group = group[low[group].argsort(kind="stable")]
    gaps = low[group][1:] - np.maximum.accumulate(high[group])[:-1]
    return float(gaps.max()), np.split(group, [gaps.argmax() + 1])
