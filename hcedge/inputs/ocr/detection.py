"""Finding lines of text with PP-OCR's DBNet: one coarse pass, and finer passes only over small print."""

import itertools
import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from hcedge.arrays import Floats
from hcedge.bundle.ocr import DETECTOR
from hcedge.inputs.ocr.boxes import Box, shares_inside
from hcedge.inputs.ocr.networks import TILE_SIDES, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.small_print import find_small_print, group_into_regions

_COARSE_PIXELS = 256**2
_LONGEST_COARSE_SIDE = 2048
_INNER_SHARE = 0.6  # of the frame, below which a picture inside it gets a coarse pass of its own
_INNER_MARGIN = 0.04  # of the picture's size
_FINE_PIXELS = 4_000_000  # for all the finer passes over one frame together
_LARGEST_ZOOM = 2.0
_TILE_OVERLAP = 64

# Heights of a line's box, in the detector's pixels.
_RELIABLE_HEIGHT = 12
_FINE_HEIGHT = 18
_PARAGRAPH_LINES = 3

_WHOLE_SHARE, _COVERED_LENGTH = 0.9, 0.7

# DBNet's own settings. It marks the core of each line, which is then grown by area * _GROWTH / perimeter.
_CORE_PROBABILITY, _LINE_PROBABILITY, _GROWTH = 0.3, 0.5, 1.45
_END_GROWTH = 1.4  # A core often stops short of a line's first and last letters.
_THINNEST_CORE = 2
_MOST_CORES = 3000


def find_lines(page: Page, run: RunGraph, quarters: int = 0, zoom: float = 1.0) -> list[Box]:
    """A box around each line, on the guess that the text is turned clockwise by so many quarter turns.

    The detector cannot tell which way text runs, so each box is as near to that guess as it can be.
    """
    whole = Box.upright(0, 0, page.width, page.height)
    large, small, hints = _coarse_pass(page, whole.turned(quarters), zoom, run)
    hints += find_small_print(page, _RELIABLE_HEIGHT / _coarse_scale(whole, zoom))
    # A meme inside padding or a screenshot gets the coarse pass that it would have had alone.
    for picture in page.pictures:
        is_settled = _holds(picture, large) and not _holds(picture, small + _unexplained(hints, large))
        if picture.area < _INNER_SHARE * whole.area and not is_settled:
            margin = _INNER_MARGIN * math.sqrt(picture.area) + _RELIABLE_HEIGHT
            region = picture.grown(margin, margin)
            passed = _coarse_pass(page, region.turned(quarters), zoom, run)
            found, found_small, faint = (_uncut(boxes, region) for boxes in passed)
            lines, doubtful = _merge(large + small, found + found_small, region), {*small, *found_small}
            large, small = [box for box in lines if box not in doubtful], [box for box in lines if box in doubtful]
            hints += faint
    regions = group_into_regions(page, small + _unexplained(hints, large))
    passes = [(region.turned(quarters), min(_FINE_HEIGHT / height, _LARGEST_ZOOM)) for region, height in regions]
    passes = list(_within_budget(passes))
    lines = large + small
    for (region, _), (finer, _) in zip(passes, _detect(page, passes, run), strict=True):
        lines = _merge(lines, finer, region)
    return lines


def _coarse_scale(region: Box, zoom: float) -> float:
    by_area, by_side = math.sqrt(_COARSE_PIXELS / region.area), _LONGEST_COARSE_SIDE / max(region.width, region.height)
    return min(zoom * by_area, by_side, _LARGEST_ZOOM)


def _coarse_pass(page: Page, region: Box, zoom: float, run: RunGraph) -> tuple[list[Box], list[Box], list[Box]]:
    """Return the region's lines that are large enough to trust, its smaller lines, and its small faint marks."""
    scale = _coarse_scale(region, zoom)
    ((lines, faint),) = _detect(page, [(region, scale)], run)
    reliable = _RELIABLE_HEIGHT / scale
    large = [line for line in lines if line.thickness >= reliable]
    return large, [line for line in lines if line not in large], [box for box in faint if box.thickness < reliable]


def _uncut(boxes: Sequence[Box], region: Box) -> list[Box]:
    """A box has margins, so that of a line which the region's edge has cut reaches over the edge."""
    return [
        box for box, share in zip(boxes, shares_inside(boxes, [region])[:, 0], strict=True) if math.isclose(share, 1)
    ]


def _holds(region: Box, boxes: Sequence[Box]) -> bool:
    return len(_outside(boxes, [region])) < len(boxes)


def _within_budget(passes: Sequence[tuple[Box, float]]) -> Iterator[tuple[Box, float]]:
    """Lower the scales as far as print stays detectable, and then cut the passes short.

    Print that fills the whole budget is far more than a caption may hold, so the frame is then refused anyway.
    """
    wanted = sum(region.area * scale**2 for region, scale in passes)
    shrink = max(math.sqrt(_FINE_PIXELS / max(wanted, _FINE_PIXELS)), _RELIABLE_HEIGHT / _FINE_HEIGHT)
    left = float(_FINE_PIXELS)
    for region, scale in passes:
        pixels = region.area * (scale * shrink) ** 2
        side = math.sqrt(min(left / pixels, 1))
        yield Box(region.origin, region.across * side, region.down * side), scale * shrink
        if (left := left - pixels) < 1:
            return


def _unexplained(hints: Sequence[Box], lines: Sequence[Box]) -> list[Box]:
    """The hints that lie in no line of a like height. A far taller line may be a paragraph that ran together."""
    alike = np.greater.outer([_PARAGRAPH_LINES * hint.thickness for hint in hints], [box.thickness for box in lines])
    covered = (shares_inside(hints, lines) * alike).sum(axis=1)
    return [hint for hint, share in zip(hints, covered, strict=True) if share < 0.5]


def _outside(boxes: Sequence[Box], others: Sequence[Box]) -> list[Box]:
    covered = shares_inside(boxes, others).sum(axis=1)
    return [box for box, share in zip(boxes, covered, strict=True) if share < 0.5]


def _merge(lines: Sequence[Box], finer: Sequence[Box], region: Box) -> list[Box]:
    """A coarse line gives way to the finer lines that cover it, unless their region may have cut it short."""
    whole = shares_inside(lines, [region])[:, 0] > _WHOLE_SHARE
    thinner = np.greater.outer([line.thickness for line in lines], [2 * box.thickness for box in finer])
    counted = whole[:, None] | thinner
    by_area = (shares_inside(lines, finer) * counted).sum(axis=1)
    # A coarse box around small print is far too tall, so the finer lines may cover only its length.
    by_length = (shares_inside(finer, lines).T * counted) @ [box.area / box.thickness for box in finer]
    kept = [
        line
        for line, area, length in zip(lines, by_area, by_length, strict=True)
        if area < 0.5 and length < _COVERED_LENGTH * line.area / line.thickness
    ]
    return kept + _unexplained(finer, kept)


def _detect(page: Page, passes: Sequence[tuple[Box, float]], run: RunGraph) -> Iterator[tuple[list[Box], list[Box]]]:
    """For each region, at about its scale: the lines in it, and the marks that are too faint to be lines.

    The maps of a region's overlapping tiles are joined before any box is drawn, so a seam never cuts a line.
    """
    tilings = [_tiles(region.width * scale, region.height * scale) for region, scale in passes]
    canvases = [
        np.maximum(page.cut(region, tiles[-1][1].stop, tiles[-1][0].stop), 1)
        for (region, _), tiles in zip(passes, tilings, strict=True)
    ]
    inputs = [canvas[tile] for canvas, tiles in zip(canvases, tilings, strict=True) for tile in tiles]
    maps = iter(run(DETECTOR, inputs) if inputs else ())
    for (region, _), canvas, tiles in zip(passes, canvases, tilings, strict=True):
        probability = np.empty(canvas.shape[:2], np.float32)
        for tile in tiles:
            inner = tuple(slice(min(side.start, _TILE_OVERLAP // 2), None) for side in tile)
            probability[tile][inner] = next(maps)[inner]
        to_page = np.stack([region.across / canvas.shape[1], region.down / canvas.shape[0]])
        lines: list[Box] = []
        faint: list[Box] = []
        for box, score in _cores(probability):
            on_page = Box(region.origin + box.origin @ to_page, box.across @ to_page, box.down @ to_page)
            (lines if score >= _LINE_PROBABILITY else faint).append(on_page)
        yield lines, faint


def _tiles(width: float, height: float) -> list[tuple[slice, slice]]:
    return list(itertools.product(_spans(height), _spans(width)))


def _spans(length: float) -> list[slice]:
    """The fewest overlapping spans, of one of the detector's sides, that cover about this length."""
    count = max(math.ceil((length - _TILE_OVERLAP) / (TILE_SIDES[-1] - _TILE_OVERLAP) - 0.1), 1)
    wanted = (length - _TILE_OVERLAP) / count + _TILE_OVERLAP
    side = min(TILE_SIDES, key=lambda side: abs(math.log(side / wanted)))
    stride = side - _TILE_OVERLAP
    return [slice(index * stride, index * stride + side) for index in range(count)]


def _cores(probability: Floats) -> Iterator[tuple[Box, float]]:
    """The box around each patch of text in the map, and the patch's mean probability."""
    marked = (probability > _CORE_PROBABILITY).astype(np.uint8)
    contours, _ = cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    for contour in sorted(contours, key=cv2.contourArea, reverse=True)[:_MOST_CORES]:
        centre, (width, height), degrees = cv2.minAreaRect(contour)
        quarters = round(degrees / 90)
        width, height = (height + 1, width + 1) if quarters % 2 else (width + 1, height + 1)
        angle = math.radians(degrees - 90 * quarters)
        across = np.array([math.cos(angle), math.sin(angle)]) * width
        down = np.array([-math.sin(angle), math.cos(angle)]) * height
        margin = width * height * _GROWTH / (2 * (width + height))
        margins = (margin * _END_GROWTH, margin) if width >= height else (margin, margin * _END_GROWTH)
        box = Box(np.add(centre, 0.5) - (across + down) / 2, across, down).grown(*margins)
        left, top, columns, rows = cv2.boundingRect(contour)
        bounds = np.s_[top : top + rows, left : left + columns]
        score = cv2.mean(probability[bounds], marked[bounds])[0]
        yield box, score if min(width, height) >= _THINNEST_CORE else 0.0
