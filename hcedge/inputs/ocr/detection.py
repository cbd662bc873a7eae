"""Finding lines of text with PP-OCR's DBNet: one coarse pass, and finer passes only over small print."""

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

_COARSE_PIXELS = 320**2
_LONGEST_COARSE_SIDE = 2048
_FINE_PIXELS = 4_000_000  # for all the finer passes over one frame together
_LARGEST_ZOOM = 2.0
_TILE_OVERLAP = 64

# Heights of a line's box, in the detector's pixels.
_RELIABLE_HEIGHT = 11
_FINE_HEIGHT = 18

# DBNet's own settings. It marks the core of each line, which is then grown by area * _GROWTH / perimeter.
_CORE_PROBABILITY, _LINE_PROBABILITY, _GROWTH = 0.3, 0.5, 1.6
_THINNEST_CORE = 2
_MOST_CORES = 3000


def find_lines(page: Page, run: RunGraph, quarters: int = 0, zoom: float = 1.0) -> list[Box]:
    """A box around each line, on the guess that the text is turned clockwise by so many quarter turns.

    The detector cannot tell which way text runs, so each box is as near to that guess as it can be.
    """
    scale = min(
        zoom * math.sqrt(_COARSE_PIXELS / (page.width * page.height)),
        _LONGEST_COARSE_SIDE / max(page.width, page.height),
        _LARGEST_ZOOM,
    )
    lines, faint = _detect(page, Box.upright(0, 0, page.width, page.height).turned(quarters), scale, run)
    reliable = _RELIABLE_HEIGHT / scale
    large = [line for line in lines if line.thickness >= reliable]
    small = [line for line in lines if line.thickness < reliable]
    hints = [box for box in faint if box.thickness < reliable] + find_small_print(page, reliable)
    regions = group_into_regions(page, small + _outside(hints, large))
    passes = [(region, min(_FINE_HEIGHT / height, _LARGEST_ZOOM)) for region, height in regions]
    wanted = sum(region.area * fine_scale**2 for region, fine_scale in passes)
    thrift = math.sqrt(_FINE_PIXELS / max(wanted, _FINE_PIXELS))
    for region, fine_scale in passes:
        finer, _ = _detect(page, region.turned(quarters), fine_scale * thrift, run)
        large = _merge(large, finer)
    return large + _outside(small, large)


def _outside(boxes: Sequence[Box], others: Sequence[Box]) -> list[Box]:
    covered = shares_inside(boxes, others).sum(axis=1)
    return [box for box, share in zip(boxes, covered, strict=True) if share < 0.5]


def _merge(lines: Sequence[Box], finer: Sequence[Box]) -> list[Box]:
    """Add the finer lines that are new. A coarse line that turns out to be a whole paragraph gives way to them."""
    thinner = np.less.outer([2 * box.thickness for box in finer], [line.thickness for line in lines])
    filled = (shares_inside(lines, finer) * thinner.T).sum(axis=1)
    kept = [line for line, share in zip(lines, filled, strict=True) if share < 0.5]
    return kept + _outside(finer, kept)


def _detect(page: Page, region: Box, scale: float, run: RunGraph) -> tuple[list[Box], list[Box]]:
    """The lines in a region at about this scale, and the marks that are too faint to be lines."""
    probability = _probability_map(page, region, scale, run)
    to_page = np.stack([region.across / probability.shape[1], region.down / probability.shape[0]])
    lines: list[Box] = []
    faint: list[Box] = []
    for box, score in _cores(probability):
        on_page = Box(region.origin + box.origin @ to_page, box.across @ to_page, box.down @ to_page)
        (lines if score >= _LINE_PROBABILITY else faint).append(on_page)
    return lines, faint


def _probability_map(page: Page, region: Box, scale: float, run: RunGraph) -> Floats:
    """The maps of overlapping tiles are joined before any box is drawn, so a seam never cuts a line."""
    (width, lefts), (height, tops) = _tiling(region.width * scale), _tiling(region.height * scale)
    pixels = np.maximum(page.cut(region, lefts[-1] + width, tops[-1] + height), 1)
    probability = np.empty(pixels.shape[:2], np.float32)
    tiles = [np.s_[top : top + height, left : left + width] for top in tops for left in lefts]
    for tile, tile_map in zip(tiles, run(DETECTOR, [pixels[tile] for tile in tiles]), strict=True):
        inner = tuple(slice(min(side.start, _TILE_OVERLAP // 2), None) for side in tile)
        probability[tile][inner] = tile_map[inner]
    return probability


def _tiling(length: float) -> tuple[int, list[int]]:
    """The side and the starts of the fewest tiles that cover about this length."""
    count = max(math.ceil((length - _TILE_OVERLAP) / (TILE_SIDES[-1] - _TILE_OVERLAP) - 0.1), 1)
    wanted = (length - _TILE_OVERLAP) / count + _TILE_OVERLAP
    side = min(TILE_SIDES, key=lambda side: abs(math.log(side / wanted)))
    return side, [index * (side - _TILE_OVERLAP) for index in range(count)]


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
        box = Box(np.add(centre, 0.5) - (across + down) / 2, across, down).grown(margin, margin)
        left, top, columns, rows = cv2.boundingRect(contour)
        bounds = np.s_[top : top + rows, left : left + columns]
        score = cv2.mean(probability[bounds], marked[bounds])[0]
        yield box, score if min(width, height) >= _THINNEST_CORE else 0.0
