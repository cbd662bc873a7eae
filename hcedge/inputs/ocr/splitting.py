"""Cutting the detector's boxes into the pieces that are recognised."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.quads import SEVERAL_WORDS, Quad

# These four are in heights of the line.
_SIDEWAYS_LENGTH = 0.4  # A box that is narrower than this is read as turned text. The word "I" is a little wider.
_LONGEST_PIECE = 36
_SPACE, _GUTTER = 0.25, 0.5

_GAP_HEIGHT = 24  # pixels
_BLANK_INK = 0.15  # of the most ink in any column of pixels


def pieces(page: Page, boxes: Sequence[Quad]) -> list[Quad]:
    turned = [box.turned(1) if box.length < _SIDEWAYS_LENGTH else box for box in boxes]
    turned = [box.grown(max(box.height - box.width, 0) / 2, 0) for box in turned]  # so that none is stretched much
    return [piece for box in _split_at_gutters(page, turned) for piece in _split_long(page, box)]


def _split_long(page: Page, box: Quad) -> list[Quad]:
    """Cut a line that is too long for the recogniser at the gaps that are nearest to even lengths."""
    count = math.ceil(box.length / _LONGEST_PIECE)
    cuts = [_emptiest(page, box, index / count, 4, _SPACE)[0] for index in range(1, count)]
    return [box.part(start, end) for start, end in itertools.pairwise([0, *cuts, 1])]


def _split_at_gutters(page: Page, boxes: Sequence[Quad]) -> list[Quad]:
    """The detector joins the lines of two columns where they come close. A row where it did not shows the gutter."""
    done = [box for box in boxes if box.length <= SEVERAL_WORDS]
    lines = [box for box in boxes if box.length > SEVERAL_WORDS]
    bounds = np.array([(*box.corners.min(axis=0), *box.corners.max(axis=0)) for box in lines]).reshape(-1, 4)
    lefts, tops, rights, feet = bounds.T
    middles, heights = (tops + feet) / 2, feet - tops
    same_row = np.abs(middles[:, None] - middles) < heights / 3
    in_right_column = (same_row & (lefts[:, None] < lefts) & (lefts - rights[:, None] < 8 * heights)).any(axis=0)
    for line, left, right, middle, height in zip(lines, lefts, rights, middles, heights, strict=True):
        is_near = (np.abs(middles - middle) < 4 * height) & (np.abs(heights - height) < height / 2)
        is_spanned = (left + 2 * height < lefts) & (lefts < right - 2 * height)
        starts = lefts[in_right_column & is_near & is_spanned]
        cut, ink = _emptiest(page, line, (starts[0] - left) / (right - left), 1, _GUTTER) if len(starts) else (0, 1)
        done += [line.part(0, cut), line.part(cut, 1)] if ink < _BLANK_INK else [line]
    return done


def _emptiest(page: Page, box: Quad, around: float, reach: int, gap: float) -> tuple[float, float]:
    """The place and the ink of the emptiest gap within `reach` heights. Places are shares of the box's width."""
    start, end = around - reach / box.length, around + reach / box.length
    page.budget.steps -= 1
    pixels = page.cut(box.part(start, end), 2 * reach * _GAP_HEIGHT, _GAP_HEIGHT)
    ink = pixels[_GAP_HEIGHT // 6 : -_GAP_HEIGHT // 6].std(axis=0).sum(axis=1)
    width = round(gap * _GAP_HEIGHT)
    means = np.convolve(ink, np.ones(width) / width, "valid")
    return start + (end - start) * (means.argmin() + width / 2) / len(ink), means.min() / max(ink.max(), 1)
