"""Finding lines of text with PP-OCR's DBNet: a coarse pass, and finer passes only over small print."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from hcedge.arrays import Floats
from hcedge.bundle.ocr import DETECTOR
from hcedge.inputs.ocr.networks import TILE_SIDES, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.patches import patches
from hcedge.inputs.ocr.quads import Quad, shares_inside

_COARSE_PIXELS = 256**2
_LARGEST_ZOOM = 2.0
_TILE_OVERLAP = 64
_INNER_SHARE = 0.6  # of the frame, below which a picture inside it gets a coarse pass of its own
# A box that is lower than the first height, in the detector's pixels, is found again at the second.
_RELIABLE_HEIGHT, _FINE_HEIGHT = 12, 18

# DBNet's own settings. It marks the core of each line, which is then grown by area * _GROWTH / perimeter.
_CORE_PROBABILITY, _LINE_PROBABILITY, _GROWTH = 0.3, 0.5, 1.45
_END_GROWTH = 1.4  # A core often stops short of a line's first and last letters.

# A row of print has at least so many steps of this many grey levels in each cell of this many pixels.
_STROKES, _STROKE_CONTRAST, _CELL = 6, 48, 32


def find_lines(page: Page, run: RunGraph) -> list[Quad]:
    scale = _coarse_scale(page.whole)
    found, reliable = _detect(page, page.whole, scale, run), _RELIABLE_HEIGHT / scale
    lines = [box for box in found if box.thickness >= reliable]
    small = [box for box in found if box.thickness < reliable] + _rows_of_strokes(page, reliable)
    for region, height in _regions(page, _unexplained(small, lines)):
        lines = _merge(lines, _detect(page, region, min(_FINE_HEIGHT / height, _LARGEST_ZOOM), run), region)
    # A meme inside padding or a screenshot gets the coarse pass that it would have had alone.
    picture = Quad.upright(*page.frame.pictures[0]).grown(_RELIABLE_HEIGHT, _RELIABLE_HEIGHT)
    if picture.area < _INNER_SHARE * page.whole.area and not (shares_inside(lines, [picture]) > 0.5).any():
        lines = _merge(lines, _detect(page, picture, _coarse_scale(picture), run), picture)
    return lines


def _coarse_scale(region: Quad) -> float:
    return min(math.sqrt(_COARSE_PIXELS / region.area), _LARGEST_ZOOM)


def _rows_of_strokes(page: Page, tallest: float) -> list[Quad]:
    """Low bands of sharp detail between calm rows. The coarse pass cannot see print of under 4 of its own pixels."""
    width, height = page.image.size
    grey = np.asarray(page.image.resize((width, height // 2 + 1), Image.Resampling.NEAREST).convert("L"), np.int16)
    steps = np.pad(np.abs(grey[:, 2:] - grey[:, :-2]) > _STROKE_CONTRAST, ((2, 2), (0, -max(width - 2, 0) % _CELL)))
    counts = steps.reshape(len(steps), steps.shape[1] // _CELL, _CELL).sum(axis=2, dtype=np.uint8)
    boxes = []
    for patch in patches(counts >= _STROKES):
        if len(patch) >= 6:
            (left, top), (right, foot) = patch.min(axis=0), patch.max(axis=0) + 1
            means = counts[top - 2 : foot + 2, left:right].mean(axis=1)
            is_calm = max(means[:2].min(), means[-2:].min()) < means[2:-2].mean() / 4
            if is_calm and right - left > 1 and 1 < foot - top < tallest / 3:
                box = Quad.upright(left * _CELL, 2 * top - 4, right * _CELL, 2 * foot - 4)
                boxes.append(box.grown(0, box.height / 4))
    return boxes


def _regions(page: Page, boxes: Sequence[Quad]) -> Iterator[tuple[Quad, float]]:
    """Upright regions around neighbouring boxes, each with the height of its smaller print."""
    cell = max(1 / _coarse_scale(page.whole), 1)
    grid = np.zeros((math.ceil(page.image.height / cell), math.ceil(page.image.width / cell)), bool)
    for box in boxes:
        reach = np.multiply((3, 1) if np.diff(np.ptp(box.corners, axis=0)) < 0 else (1, 3), box.thickness)
        left, top = ((box.corners.min(axis=0) - reach).clip(min=0) / cell).astype(int)
        right, bottom = ((box.corners.max(axis=0) + reach) / cell).astype(int)
        grid[top : bottom + 1, left : right + 1] = True
    regions = [Quad.upright(*patch.min(axis=0) * cell, *(patch.max(axis=0) + 1) * cell) for patch in patches(grid)]
    heights = np.array([box.thickness for box in boxes])
    for region, inside in zip(regions, shares_inside(boxes, regions).T, strict=True):
        yield region, float(np.quantile(heights[inside > 0], 0.25))


def _unexplained(boxes: Sequence[Quad], lines: Sequence[Quad]) -> list[Quad]:
    """The boxes that lie in no line of a like height. A far taller line may be a paragraph that ran together."""
    alike = np.greater.outer([3 * box.thickness for box in boxes], [line.thickness for line in lines])
    covered = (shares_inside(boxes, lines) * alike).sum(axis=1)
    return [box for box, share in zip(boxes, covered, strict=True) if share < 0.5]


def _merge(lines: Sequence[Quad], finer: Sequence[Quad], region: Quad) -> list[Quad]:
    """A coarse line gives way to the finer lines that cover it, unless their region may have cut it short."""
    whole = shares_inside(lines, [region]) > 0.9
    thinner = np.greater.outer([line.thickness for line in lines], [2 * box.thickness for box in finer])
    covered = (shares_inside(lines, finer) * (whole | thinner)).sum(axis=1)
    kept = [line for line, share in zip(lines, covered, strict=True) if share < 0.4]
    return kept + _unexplained(finer, kept)


def _detect(page: Page, region: Quad, scale: float, run: RunGraph) -> list[Quad]:
    """The lines in an upright region, at about this scale. Tiles are joined first, so a seam never cuts a line."""
    tiles = list(itertools.product(_spans(region.height * scale), _spans(region.width * scale)))
    height, width = (span.stop for span in tiles[-1])
    page.budget.spend(sum((rows.stop - rows.start) * (cols.stop - cols.start) for rows, cols in tiles) / 1000)
    canvas, probability = page.cut(region, width, height), np.empty((height, width), np.float32)
    for tile, found in zip(tiles, run(DETECTOR, [canvas[tile] for tile in tiles]), strict=True):
        inner = tuple(slice(min(side.start, _TILE_OVERLAP // 2), None) for side in tile)
        probability[tile][inner] = found[inner]
    size = np.array([region.width / width, region.height / height])
    return [Quad(region.origin + box.origin * size, box.across * size, box.down * size) for box in _cores(probability)]


def _spans(length: float) -> list[slice]:
    """The fewest overlapping spans, of one of the detector's sides, that cover about this length."""
    count = max(math.ceil((length - _TILE_OVERLAP) / (TILE_SIDES[-1] - _TILE_OVERLAP) - 0.1), 1)
    wanted = (length - _TILE_OVERLAP) / count + _TILE_OVERLAP
    side = min(TILE_SIDES, key=lambda side: abs(math.log(side / wanted)))
    stride = side - _TILE_OVERLAP
    return [slice(index * stride, index * stride + side) for index in range(count)]


def _cores(probability: Floats) -> Iterator[Quad]:
    """The box around each patch of text in the map: upright, or along the patch's main axis if that fits it better."""
    for patch in patches(probability > _CORE_PROBABILITY):
        if probability[patch[:, 1], patch[:, 0]].mean() < _LINE_PROBABILITY:
            continue
        x, y = (patch - patch.mean(axis=0)).T
        angle = (math.atan2(2 * x @ y, x @ x - y @ y) / 2 + math.pi / 4) % (math.pi / 2) - math.pi / 4
        tilted = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        axes = min(np.eye(2), tilted, key=lambda axes: (np.ptp(axes @ patch.T, axis=1) + 1).prod())
        along = axes @ (patch.T + 0.5)
        width, height = np.ptp(along, axis=1) + 1
        margin = width * height * _GROWTH / (2 * (width + height))
        margins = (margin * _END_GROWTH, margin) if width >= height else (margin, margin * _END_GROWTH)
        yield Quad((along.min(axis=1) - 0.5) @ axes, axes[0] * width, axes[1] * height).grown(*margins)
