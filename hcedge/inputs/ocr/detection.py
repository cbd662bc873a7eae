"""Finding lines of text with PP-OCR's DBNet: a coarse pass, and finer passes only over small print."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hcedge.bundle.ocr import DETECTOR
from hcedge.inputs.ocr.lines import SURELY_TEXT
from hcedge.inputs.ocr.networks import TILE_SIDES, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.patches import patches
from hcedge.inputs.ocr.quads import Quad, shares_inside

_Pass = tuple[Quad, float]  # a region, and about the scale at which the detector sees it

_COARSE_PIXELS = 288**2  # 256 x 256 loses a point and a half of word recall on real posts.
_LONGEST_SIDE, _LARGEST_ZOOM = 2048, 2.0
_TILE_OVERLAP = 64
_INNER_SHARE = 0.6  # of the frame, below which a picture inside it gets a coarse pass of its own
# A box that is lower than the first height, in the detector's pixels, is found again at the second.
_RELIABLE_HEIGHT, _FINE_HEIGHT = 12, 18
_CLOSER = 1.5

# DBNet's own settings. It marks the core of each line, which is then grown by area * _GROWTH / perimeter.
_CORE_PROBABILITY, _LINE_PROBABILITY, _GROWTH = 0.3, 0.5, 1.45
_END_GROWTH = 1.4  # A core often stops short of a line's first and last letters.
_TILTED_AREA = 0.97

# A row of print has at least so many steps of this many grey levels in each cell of this many pixels.
_STROKES, _STROKE_CONTRAST, _CELL = 6, 48, 32
_FEWEST_CELLS, _CALM = 6, 0.25


def find_lines(page: Page, run: RunGraph, is_new: Callable[[Quad], bool]) -> list[Quad]:
    """A box around each line. Small print is followed up only where `is_new` says that it has not been read yet."""
    scale = _coarse_scale(page.whole)
    found, reliable = _detect(page, [(page.whole, scale)], run), _RELIABLE_HEIGHT / scale
    lines = [box for box in found if box.thickness >= reliable and box.certainty >= _LINE_PROBABILITY]
    small = [box for box in found if box.thickness < reliable]
    # Footage is full of faint marks, so on the frames between a clip's scenes only sure ones are followed up.
    if page.frame.scored:
        small += _rows_of_strokes(page, reliable)
    else:
        small = [box for box in small if box.certainty >= SURELY_TEXT]
    small = list(filter(is_new, unexplained(small, lines)))
    passes = _regions(page, small, [_FINE_HEIGHT / box.thickness for box in small])
    # A meme inside padding or a screenshot gets the coarse pass that it would have had alone.
    if page.frame.scored:
        picture = page.around(Quad.upright(*page.frame.pictures[0]).grown(_FINE_HEIGHT, _FINE_HEIGHT).corners)
        if picture.area < _INNER_SHARE * page.whole.area and not (shares_inside(lines + small, [picture]) > 0.5).any():
            lines = _merge(page, lines, [(picture, _coarse_scale(picture))], run)
    return _merge(page, lines, passes, run)


def look_closer(page: Page, boxes: Sequence[Quad], run: RunGraph) -> list[Quad]:
    """The lines that the detector finds around these boxes at a larger scale than before."""
    scales = [max(_CLOSER * _coarse_scale(page.whole), _CLOSER * _FINE_HEIGHT / box.thickness) for box in boxes]
    return _merge(page, [], _regions(page, boxes, scales), run)


def look_sideways(page: Page, run: RunGraph) -> list[Quad]:
    """The lines that run up or down the frame. The detector misses many of them unless the frame is turned."""
    found = _detect(page, [(page.whole.turned(1), _coarse_scale(page.whole))], run)
    return [box for box in found if box.certainty >= SURELY_TEXT and box.length > 1.5]


def _coarse_scale(region: Quad) -> float:
    return min(math.sqrt(_COARSE_PIXELS / region.area), _LONGEST_SIDE / max(region.width, region.height), _LARGEST_ZOOM)


def _rows_of_strokes(page: Page, tallest: float) -> list[Quad]:
    """Low bands of sharp detail between calm rows. The coarse pass cannot see print of under 4 of its own pixels."""
    width, height = page.image.size
    grey = np.asarray(page.image.resize((width, height // 2 + 1), Image.Resampling.NEAREST).convert("L"))
    ahead, behind = grey[:, 2:], grey[:, :-2]
    steps = np.zeros((len(grey) + 4, math.ceil(width / _CELL) * _CELL), np.uint8)
    steps[2:-2, : ahead.shape[1]] = np.maximum(ahead, behind) - np.minimum(ahead, behind) > _STROKE_CONTRAST
    counts = np.einsum("ijk->ij", steps.reshape(len(steps), -1, _CELL))
    boxes = []
    for patch in patches(counts >= _STROKES, least=_FEWEST_CELLS):
        (left, top), (right, foot) = patch.min(axis=0).tolist(), (patch.max(axis=0) + 1).tolist()
        if right - left > 1 and 1 < foot - top < tallest / 3:
            sums = counts[top - 2 : foot + 2, left:right].sum(axis=1)
            if max(sums[:2].min(), sums[-2:].min()) < sums[2:-2].mean() * _CALM:
                box = Quad.upright(left * _CELL, 2 * top - 4, right * _CELL, 2 * foot - 4)
                boxes.append(box.grown(0, box.height / 4))
    return boxes


def _regions(page: Page, boxes: Sequence[Quad], scales: Sequence[float]) -> list[_Pass]:
    """Separate upright regions around neighbouring boxes, each with a scale that suits most of its boxes."""
    if not boxes:
        return []
    page.budget.spend([len(boxes)])
    cell = max(2 / _coarse_scale(page.whole), 1)
    wanted = np.zeros((math.ceil(page.image.height / cell), math.ceil(page.image.width / cell)))
    for box, scale in sorted(zip(boxes, scales, strict=True), key=lambda pair: pair[1]):
        reach = np.multiply((2, 0.7) if np.diff(np.ptp(box.corners, axis=0)) < 0 else (0.7, 2), box.thickness)
        left, top = ((box.corners.min(axis=0) - reach).clip(min=0) / cell).astype(int)
        right, bottom = ((box.corners.max(axis=0) + reach) / cell).astype(int)
        wanted[top : bottom + 1, left : right + 1] = min(scale, _LARGEST_ZOOM)
    covered, count = wanted > 0, 0
    while len(found := patches(covered)) != count:
        count = len(found)
        for patch in found:
            (left, top), (right, bottom) = patch.min(axis=0), patch.max(axis=0)
            covered[top : bottom + 1, left : right + 1] = True
    inside = (np.sort(scales[scales > 0]) for scales in (wanted[patch[:, 1], patch[:, 0]] for patch in found))
    return [
        (page.around(np.concatenate([patch, patch + 1]) * cell), float(scales[len(scales) * 4 // 5]))
        for patch, scales in zip(found, inside, strict=True)
    ]


def unexplained(boxes: Sequence[Quad], lines: Sequence[Quad]) -> list[Quad]:
    """The boxes that lie in no line of a like height. A far taller line may be a paragraph that ran together."""
    alike = np.greater.outer([3 * box.thickness for box in boxes], [line.thickness for line in lines])
    covered = (shares_inside(boxes, lines) * alike).sum(axis=1)
    return [box for box, share in zip(boxes, covered, strict=True) if share < 0.5]


def _merge(page: Page, lines: Sequence[Quad], passes: Sequence[_Pass], run: RunGraph) -> list[Quad]:
    """Add the lines of finer passes. A coarse line gives way to those that cover it, unless they may be cut short."""
    finer = [box for box in _detect(page, passes, run) if box.certainty >= _LINE_PROBABILITY]
    whole = (shares_inside(lines, [region for region, _ in passes]) > 0.9).any(axis=1, keepdims=True)
    thinner = np.greater.outer([line.thickness for line in lines], [2 * box.thickness for box in finer])
    covered = (shares_inside(lines, finer) * (whole | thinner)).sum(axis=1)
    kept = [line for line, share in zip(lines, covered, strict=True) if share < 0.4]
    return kept + unexplained(finer, kept)


def _detect(page: Page, passes: Sequence[_Pass], run: RunGraph) -> list[Quad]:
    """Every mark in these regions. The maps of a region's tiles are joined first, so a seam never cuts a line."""
    tilings = [list(itertools.product(_spans(box.height * scale), _spans(box.width * scale))) for box, scale in passes]
    page.budget.spend(
        [math.prod(side.stop - side.start for side in tile) / 1000 for tiles in tilings for tile in tiles]
    )
    canvases = [
        page.cut(box, tiles[-1][1].stop, tiles[-1][0].stop) for (box, _), tiles in zip(passes, tilings, strict=True)
    ]
    inputs = [canvas[tile] for canvas, tiles in zip(canvases, tilings, strict=True) for tile in tiles]
    maps, boxes = iter(run(DETECTOR, inputs) if inputs else ()), []
    for (region, _), canvas, tiles in zip(passes, canvases, tilings, strict=True):
        probability = np.empty(canvas.shape[:2], np.float32)
        for tile in tiles:
            inner = tuple(slice(min(side.start, _TILE_OVERLAP // 2), None) for side in tile)
            probability[tile][inner] = next(maps)[inner]
        cores = patches(probability > _CORE_PROBABILITY, least=3)
        page.budget.spend([len(cores)])
        to_page = np.stack([region.across / canvas.shape[1], region.down / canvas.shape[0]])
        for core in cores:
            box = _box_around(core)
            box = Quad(region.origin + box.origin @ to_page, box.across @ to_page, box.down @ to_page)
            box = box if box.across[1] else page.around(box.corners)
            boxes.append(replace(box, certainty=float(probability[core[:, 1], core[:, 0]].mean())))
    return boxes


def _spans(length: float) -> list[slice]:
    """The fewest overlapping spans, of one of the detector's sides, that cover about this length."""
    count = max(math.ceil((length - _TILE_OVERLAP) / (TILE_SIDES[-1] - _TILE_OVERLAP) - 0.1), 1)
    wanted = (length - _TILE_OVERLAP) / count + _TILE_OVERLAP
    side = min(TILE_SIDES, key=lambda side: abs(math.log(side / wanted)))
    stride = side - _TILE_OVERLAP
    return [slice(index * stride, index * stride + side) for index in range(count)]


def _box_around(core: NDArray[np.intp]) -> Quad:
    """The box of the line that has this core: upright, or along the core's main axis if that fits it clearly better."""
    x, y = (core - core.mean(axis=0)).T  # Long dot products of these would wake BLAS's threads.
    angle = (math.atan2(2 * (x * y).sum(), (x * x - y * y).sum()) / 2 + math.pi / 4) % (math.pi / 2) - math.pi / 4
    axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    along, upright = axes @ (core.T + 0.5), core.T + 0.5
    if (np.ptp(along, axis=1) + 1).prod() > _TILTED_AREA * (np.ptp(upright, axis=1) + 1).prod():
        axes, along = np.eye(2), upright
    width, height = np.ptp(along, axis=1) + 1
    margin = width * height * _GROWTH / (2 * (width + height))
    margins = (margin * _END_GROWTH, margin) if width >= height else (margin, margin * _END_GROWTH)
    return Quad((along.min(axis=1) - 0.5) @ axes, axes[0] * width, axes[1] * height).grown(*margins)
