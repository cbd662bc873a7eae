"""Finding a picture by its edges, whatever surrounds it: an app, a blur, a gradient or a pattern.

Blurs and gradients have no sharp edges, and those of a pattern recur. The edges that are left propose lines, every
rectangle between those lines is measured, and one fitted score says which of them, if any, is a picture. The search
reads a fixed number of pixels, so its cost does not grow with the frame.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hcedge.arrays import Flags, Floats, Pixels

Sides = tuple[int, int, int, int]  # left, top, right, bottom

# The score is a network with one hidden layer, which `benchmarks/pictures.py` fits. Above 0, a rectangle is a picture.
# That costs a further run of the tower, so the bias gives one to only 1 in 50 real memes, many of them screenshots.
_HIDDEN = {
    "constant": (0.29, -1.37, 2.74, 1.21, -0.16, 0.44, -0.16, 1.77),
    "area": (1.38, 2.35, 1.19, 0.57, -0.02, -0.99, -0.05, 2.37),
    "share of the edges": (1.98, 0.71, -1.79, -1.37, -0.03, 2.72, -0.07, 0.14),
    "edges outside": (2.74, 0.66, -1.91, -0.49, -0.05, -4.07, -0.08, 0.34),
    "their log": (-2.32, 0.93, -0.17, 0.01, 0.02, -1.37, 0.01, 0.33),
    "on a phone": (1.84, 0.45, -0.21, 0.51, 0.0, 0.06, -0.1, 1.26),
    "log of the edges inside": (-0.52, 0.19, -0.34, 0.11, -0.03, -0.95, 0.02, 0.36),
    "blank rows outside": (-2.34, -4.74, 0.62, -1.96, 0.05, -1.48, 0.0, -2.86),
    "outline": (2.16, -1.33, 3.12, -1.79, -0.05, -2.86, -0.05, 0.35),
    "weakest side": (1.19, 0.75, -0.72, -1.35, -0.08, 1.48, 0.02, -0.02),
    "outline past the corners": (-0.57, -0.9, 0.12, 1.12, -0.03, 2.06, -0.07, 1.03),
    "sides on the border": (-0.44, 0.68, -0.06, -0.94, 0.03, 0.73, -0.03, -0.89),
    "log of the aspect": (-0.68, 1.48, 0.19, 1.73, -0.16, 0.17, -0.08, -1.68),
    "off centre across": (-1.44, -1.14, -0.36, 1.4, 0.09, -0.54, 0.01, 1.03),
    "off centre down": (-0.16, 1.27, -1.33, 1.0, -0.02, 0.9, -0.11, 0.55),
}
_OUTPUT, _BIAS = (5.45, -5.36, -4.86, -4.28, -0.04, -5.91, -0.16, -4.32), 1.26
_WEIGHTS = np.array(list(_HIDDEN.values()), np.float32).T.copy()

_LINES, _PROBES = 320, 64  # Each direction is read at so many lines, and at so many points along each line.
_EDGE_LEVELS = 3  # of 255, above JPEG noise
_BLANK_LEVELS = 8
_PATTERN_REPEATS = 3
_STRAIGHT_LINES = 8
_STRAY_SHARE = 0.004  # of the edges, which may lie outside the others on each side
_AREAS = (0.06, 0.85)  # A smaller picture is an icon, and the tower sees a larger one well enough in the whole.
_MAX_ASPECT = 4  # Anything longer is a bar or a line of text.
_PHONE_ASPECT = 1.7


def find_outlined(frame: Image.Image, box: Sides) -> Sides | None:
    """Return the picture inside `box`, to the pixel, if there is one."""
    rectangles, measures = measure_rectangles(frame, box)
    hidden = np.einsum("hm,mr->hr", _WEIGHTS, measures).clip(0)  # A matrix product would wake BLAS's threads.
    scores = np.einsum("h,hr->r", np.array(_OUTPUT, np.float32), hidden) + _BIAS
    if not np.any(scores > 0):
        return None
    rough = rectangles[np.argmax(scores)].tolist()
    left, top, right, bottom = (_sharpest_line(frame, box, rough, side) for side in range(4))
    return left, top, right, bottom


def measure_rectangles(frame: Image.Image, box: Sides) -> tuple[NDArray[np.int_], Floats]:
    """Return the rectangles [count, 4] that could be a picture, and what `_HIDDEN` names [measures, count]."""
    width, height = box[2] - box[0], box[3] - box[1]
    rows = _Direction(np.ascontiguousarray(_grey(frame, box, _PROBES, min(_LINES, height)).T))
    columns = _Direction(_grey(frame, box, min(_LINES, width), _PROBES))
    areas = np.outer(rows.spans, columns.spans)
    aspects = np.abs(np.log(rows.spans * height)[:, None] - np.log(columns.spans * width))
    kept = np.flatnonzero((areas >= _AREAS[0]) & (areas <= _AREAS[1]) & (aspects < np.log(_MAX_ASPECT)))
    down, across = np.divmod(kept, len(columns.spans))
    (top, bottom), (left, right) = rows.places.take(down, axis=1), columns.places.take(across, axis=1)
    counts = rows.count(down, left, right), columns.count(across, top, bottom)
    inside, outline, overshoot, on_border, _ = counts[0] + counts[1]
    area, edges = areas.take(kept), rows.density + columns.density
    outside = (edges - inside).clip(0) / 2 / (1 - area)
    log_outside, log_inside = (np.log(density / 0.05 + 0.04) for density in (outside, inside / 2 / area))
    sides = np.array([left * width + box[0], top * height + box[1], right * width + box[0], bottom * height + box[1]])
    measures = [
        np.ones_like(area),
        area,
        inside / (edges + 1e-9),
        10 * outside,
        log_outside,
        np.full_like(area, frame.height >= _PHONE_ASPECT * frame.width),
        log_inside,
        rows.blank_outside[down],
        outline / (4 - on_border),
        np.minimum(counts[0][-1], counts[1][-1]),
        overshoot,
        on_border,
        aspects.take(kept),
        np.sqrt(np.abs((sides[0] + sides[2]) / frame.width - 1)),
        np.abs(top + bottom - 1),
    ]
    return sides.round().astype(int).T, np.array(measures, np.float32)


class _Direction:
    """The edges between neighbouring lines [probes, lines], and the pairs of lines that could be opposite sides."""

    def __init__(self, lines: Pixels) -> None:
        edges, filled = _edges(lines), np.ptp(lines[2:-2], axis=0) > _BLANK_LEVELS
        cuts = _cuts(edges, filled)
        self._pairs = np.array(np.nonzero(cuts[:, None] < cuts))  # [2, pairs]
        self.places = (cuts / len(filled)).astype(np.float32).take(self._pairs)
        self.spans = self.places[1] - self.places[0]
        blank = np.concatenate([[0], (~filled).cumsum()])[cuts] / len(filled)
        self.blank_outside = blank[-1] - blank[self._pairs[1]] + blank[self._pairs[0]]
        # Column N + 2 counts the edges up to and including cut N. An edge may be two lines wide.
        totals = np.zeros((_PROBES + 1, len(filled) + 4), np.int16)
        totals[1:, 3:-2] = edges
        counted = totals.cumsum(axis=1, dtype=np.int16)[:, cuts + np.arange(4)[:, None]].cumsum(axis=0)
        before, short_of, up_to, past = counted.transpose(1, 2, 0).astype(np.float32, order="C")  # [cuts, probes + 1]
        self._before, self._along, self._past = before / edges.size, up_to - short_of, past / edges.size
        self._on_border = ((cuts == 0) | (cuts == len(filled))).astype(np.float32)
        self.density = self._past[-1, -1]

    def count(self, pairs: NDArray[np.intp], start: Floats, end: Floats) -> Floats:
        """Measure pairs of sides that run from `start` to `end`, which are shares of the lines' length.

        The result is the edges between them, how much of the two is drawn, how far their edges run on past the
        corners, how many of the two lie on the border, and how much of the weaker of the others is drawn.
        """
        sides = self._pairs.take(pairs, axis=1)
        first, last = (sides * (_PROBES + 1) + (place * _PROBES + 0.5).astype(np.intp) for place in (start, end))
        between = self._past.take(last[1]) - self._past.take(first[1])
        between -= self._before.take(last[0]) - self._before.take(first[0])
        drawn = self._along.take(last) - self._along.take(first)
        overshoot = (self._along[:, -1].take(sides) - drawn).sum(axis=0) / _PROBES
        shares, on_border = drawn / np.maximum(last[0] - first[0], 1).astype(np.float32), self._on_border.take(sides)
        weaker = np.minimum(*(shares + on_border))
        return np.array([between, shares[0] + shares[1], overshoot, on_border[0] + on_border[1], weaker])


def _grey(frame: Image.Image, box: Sides, columns: int, rows: int) -> Pixels:
    return np.asarray(frame.resize((columns, rows), Image.Resampling.NEAREST, box).convert("L"))


def _steps(lines: Pixels) -> NDArray[np.int16]:
    return np.abs(np.subtract(lines[:, 1:], lines[:, :-1], dtype=np.int16))


def _edges(lines: Pixels) -> Flags:
    """An edge is a step that is much larger than the one a little to either side, and rare along its probe."""
    steps = _steps(lines)
    beside = np.concatenate([steps[:, :2], steps, steps[:, -2:]], axis=1)
    edges: Flags = steps > _EDGE_LEVELS + 2 * np.minimum(beside[:, :-4], beside[:, 4:])
    places, levels = np.flatnonzero(edges), lines.ravel() >> 3
    probes = places // edges.shape[1]
    kinds = (probes << 5 | levels.take(places + probes)) << 5 | levels.take(places + probes + 1)
    edges.ravel()[places] = np.bincount(kinds).take(kinds) < _PATTERN_REPEATS
    return edges


def _cuts(edges: Flags, filled: Flags) -> NDArray[np.intp]:
    """Propose sides: the border, straight edges, the extent of all edges, and the longest block between blanks."""
    straight = (edges[:-2] & edges[1:-1] & edges[2:]).sum(axis=0, dtype=np.int8)
    longest, long = np.argsort(-straight, kind="stable")[:_STRAIGHT_LINES], np.flatnonzero(straight >= _PROBES / 6)
    totals = edges.sum(axis=0, dtype=np.int8).cumsum()
    extent = np.searchsorted(totals, totals[-1] * np.array([_STRAY_SHARE, 1 - _STRAY_SHARE]))
    blocks = np.flatnonzero(np.diff(np.concatenate([[False], filled, [False]]))).reshape(-1, 2)
    block = blocks[np.argsort(blocks[:, 0] - blocks[:, 1], kind="stable")[:1]].ravel()
    at_edges = np.concatenate([longest[straight[longest] >= _PROBES / 16], long[:1], long[-1:], extent]) + 1
    return np.array(sorted({0, len(filled), *at_edges.tolist(), *block.tolist()}))


def _sharpest_line(frame: Image.Image, box: Sides, rough: list[int], side: int) -> int:
    """Place one side exactly, by reading every line of pixels near it."""
    axis, place = side % 2, rough[side]
    reach = (box[axis + 2] - box[axis]) // _LINES + 2
    start, end = max(place - reach, box[axis]), min(place + reach, box[axis + 2])
    if place == box[side]:
        return place
    if axis:
        lines = _grey(frame, (rough[0], start, rough[2], end), _PROBES, end - start).T
    else:
        lines = _grey(frame, (start, rough[1], end, rough[3]), end - start, _PROBES)
    return start + 1 + int(_steps(lines).sum(axis=0).argmax())
