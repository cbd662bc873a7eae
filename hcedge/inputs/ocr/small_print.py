"""Guessing where a frame has print that is too small for the coarse pass, at a fraction of the detector's cost."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from hcedge.arrays import Array
from hcedge.inputs.ocr.boxes import Box, shares_inside
from hcedge.inputs.ocr.page import Page

_MOST_PIXELS = 16_000_000  # a larger frame is searched at a reduced size
_STROKE_CONTRAST = 48  # grey levels between pixels that are two apart
_WORD_GAP = 9  # pixels
_LOWEST_PRINT = 5  # pixels
_SHORTEST_RUN = 3  # heights
_TURN_CONTRAST = 16  # grey levels
_FEWEST_TURNS, _CONVINCING_TURNS = 10, 40  # between darkening and lightening along a run. A letter has about three.
_CALM_SHARE = 0.45  # of the run's own contrast
_BOX_HEIGHT = 1.5  # of the detector's box, in heights of the strokes
_MOST_GUESSES = 2000

_REACH = (3.0, 1.0)  # how far a region extends along and above its lines, in their heights
_GRID_CELLS = 256**2
_MOST_REGIONS = 256


def find_small_print(page: Page, below_height: float) -> list[Box]:
    """Boxes around low, long runs of upright strokes. The detector decides which of them are text."""
    halvings = max(math.ceil(math.log(page.width * page.height / _MOST_PIXELS, 4)), 0)
    tallest = below_height / _BOX_HEIGHT / 2**halvings
    if tallest < _LOWEST_PRINT:
        return []
    grey = cv2.cvtColor(page.level(halvings), cv2.COLOR_BGR2GRAY)
    contrast = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((1, 3), np.uint8))
    strokes = (contrast > _STROKE_CONTRAST).view(np.uint8)
    runs = cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((1, max(_WORD_GAP, int(tallest / 2) | 1)), np.uint8))
    # Opening parts the lines of a paragraph, which touch at their ascenders, and drops lone edges.
    runs = cv2.morphologyEx(runs, cv2.MORPH_OPEN, np.ones((3, 2 * _WORD_GAP + 1), np.uint8))
    contours, _ = cv2.findContours(runs, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    guesses = []
    for left, top, width, height in map(cv2.boundingRect, contours):
        is_line = _LOWEST_PRINT <= height <= tallest and width >= _SHORTEST_RUN * height
        if is_line and _looks_printed(grey[:, left : left + width], contrast[:, left : left + width], top, height):
            box = Box.upright(*(value * 2**halvings for value in (left, top, width, height)))
            guesses.append(box.grown(0, box.height * (_BOX_HEIGHT - 1) / 2))
    return sorted(guesses, key=lambda box: -box.width)[:_MOST_GUESSES]


def _looks_printed(grey: Array, contrast: Array, top: int, height: int) -> bool:
    """Print alternates between ink and paper many times, and unlike foliage it has a calm row above and below it."""
    changes = np.diff(grey[top + height // 2].astype(int))
    turns = np.count_nonzero(np.diff(changes[np.abs(changes) > _TURN_CONTRAST] > 0))
    if not _FEWEST_TURNS <= turns < _CONVINCING_TURNS:
        return bool(turns >= _CONVINCING_TURNS)
    reach, foot = height // 2 + 1, top + height
    margins = (contrast[max(top - reach, 0) : top], contrast[foot : foot + reach])
    calm = _CALM_SHARE * contrast[top:foot].mean()
    return all(margin.mean(axis=1).min() < calm for margin in margins if margin.size)


def group_into_regions(page: Page, boxes: Sequence[Box]) -> list[tuple[Box, float]]:
    """Return upright regions around neighbouring boxes, fullest first, each with the height of its smaller print."""
    if not boxes:
        return []
    cell = max(math.sqrt(page.width * page.height / _GRID_CELLS), 1)
    grid = np.zeros((math.ceil(page.height / cell), math.ceil(page.width / cell)), np.uint8)
    for box in boxes:
        reach = np.multiply(_REACH if box.width >= box.height else _REACH[::-1], box.thickness)
        left, top = ((box.corners.min(axis=0) - reach).clip(min=0) / cell).astype(int)
        right, bottom = ((box.corners.max(axis=0) + reach) / cell).astype(int)
        grid[top : bottom + 1, left : right + 1] = 1
    contours, _ = cv2.findContours(grid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    regions = [Box.upright(*(value * cell for value in cv2.boundingRect(contour))) for contour in contours]
    inside = shares_inside(boxes, regions).T
    thickness, areas = np.array([(box.thickness, box.area) for box in boxes]).T
    fullest = np.argsort(-inside @ (areas / thickness**2), kind="stable")[:_MOST_REGIONS]
    return [(regions[i], float(np.quantile(thickness[inside[i] > 0], 0.25))) for i in fullest if inside[i].any()]
