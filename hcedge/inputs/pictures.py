"""Finding the parts of a frame that the image tower should see.

The tower squashes its input to a small square, so padding or an app's interface leaves little of a meme. Plain margins
hold nothing, so they are cut off, which costs no further run of the tower. Anything else around a picture might matter,
so a picture inside a screenshot, and each panel of a long strip, is scored in addition to the whole.

The search reads a fixed grid of pixels, so its cost does not grow with the size of the frame.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hcedge.arrays import Flags

# Raise this whenever a change here moves any box, because cached training features are keyed by it.
PICTURES_VERSION = 1
MAX_PICTURES = 8

_Colours = NDArray[np.int16]  # [3, ...], with the channel first

_GRID_POINTS = 128  # along each side
_MIN_SIDE_PIXELS = 24

_MARGIN_TOLERANCE = 20  # in levels of 255, which allows for JPEG noise
_MARGIN_LAYERS = 2  # the padding, and then the meme's own margin

_BACKGROUND_TOLERANCE = 8  # tighter, so that a dark picture stands out from a dark interface
_BACKGROUND_CANDIDATES = 2
_MIN_BACKGROUND_SHARE = 0.1
_MIN_BACKGROUND_AROUND = 0.5
_BLANK_LINE_SHARE = 0.04  # A line is blank with this much content, such as a scroll bar or a card's outline.
_PICTURE_SHARES = (0.06, 0.85)  # of the trimmed frame's area
_MAX_PICTURE_ASPECT = 4  # Anything longer is a bar or a line of text.
_PHONE_ASPECT = 1.7
_MIN_INTERFACE_SHARE = 0.1  # A picture is framed if this much of the height lies above it, and as much below.
_MAX_FRAMED_SHARE, _MAX_LOOSE_SHARE = 0.55, 0.35  # of the area of a frame that is not shaped like a phone
_MIN_SOLIDITY = 0.6
_NESTED_PICTURES = 2  # A post on a page, or a screenshot of a screenshot, holds the meme one level further in.

_STRIP_ASPECT = 3
_MIN_STRIP_PIXELS = 100  # A narrower strip is a banner or a line of text, and has no panels.


class Box(NamedTuple):
    """A rectangle, in the form that `Image.crop` takes."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def area(self) -> int:
        return self.width * self.height


def find_pictures(frame: Image.Image) -> list[Box]:
    """Return the boxes to score in an RGB frame, with the most likely picture first.

    Pictures found inside the frame come first, from the innermost out. Next is the whole frame without its plain
    margins, which is the only box of an ordinary meme. The panels of a long strip come last.
    """
    outer = Box(0, 0, *frame.size)
    if min(frame.size) < _MIN_SIDE_PIXELS:
        return [outer]
    grid = _trim(frame, outer)
    pictures = [grid.box]
    for _ in range(_NESTED_PICTURES):
        picture = _find_picture(grid, outer)
        if picture is None:
            break
        outer, grid = picture, _trim(frame, picture)
        pictures.insert(0, grid.box)
    return pictures + _panels(pictures[-1], MAX_PICTURES - len(pictures))


@dataclass(frozen=True)
class _Grid:
    """Evenly spaced pixels from one box of a frame."""

    frame: Image.Image
    box: Box
    colours: _Colours  # [3, rows, columns]

    @classmethod
    def sample(cls, frame: Image.Image, box: Box, columns: int = _GRID_POINTS, rows: int = _GRID_POINTS) -> "_Grid":
        points = frame.resize((min(columns, box.width), min(rows, box.height)), Image.Resampling.NEAREST, box)
        return cls(frame, box, np.asarray(points).transpose(2, 0, 1).astype(np.int16, order="C"))

    def content(self, background: _Colours, tolerance: int) -> Flags:
        """Return which points differ from a background colour."""
        return np.asarray(np.abs(self.colours - background[:, None, None]).max(axis=0) > tolerance)

    def locate(self, points: Box, background: _Colours, tolerance: int, blank_share: float = 0) -> Box:
        """Turn a box of grid points into a box of pixels, by reading every line in the grid step across each edge.

        Exact edges give a padded meme the very pixels of the original, and so the same score.
        """
        xs = _positions(self.box.left, self.box.width, self.colours.shape[2])
        ys = _positions(self.box.top, self.box.height, self.colours.shape[1])
        left = self.box.left if points.left == 0 else xs[points.left]
        top = self.box.top if points.top == 0 else ys[points.top]
        right = self.box.right if points.right == len(xs) else xs[points.right - 1] + 1
        bottom = self.box.bottom if points.bottom == len(ys) else ys[points.bottom - 1] + 1
        known = Box(left, top, right, bottom)

        def filled_lines(band: Box, axis: int) -> list[int]:
            start, size = (band.top, (_GRID_POINTS, band.height)) if axis else (band.left, (band.width, _GRID_POINTS))
            content = _Grid.sample(self.frame, band, *size).content(background, tolerance)
            return [start + int(line) for line in np.flatnonzero(content.mean(axis=axis) > blank_share)]

        if points.left > 0:
            left = min(filled_lines(known._replace(left=xs[points.left - 1], right=left + 1), 0), default=left)
        if points.top > 0:
            top = min(filled_lines(known._replace(top=ys[points.top - 1], bottom=top + 1), 1), default=top)
        if points.right < len(xs):
            lines = filled_lines(known._replace(left=right - 1, right=xs[points.right] + 1), 0)
            right = max(lines, default=right - 1) + 1
        if points.bottom < len(ys):
            lines = filled_lines(known._replace(top=bottom - 1, bottom=ys[points.bottom] + 1), 1)
            bottom = max(lines, default=bottom - 1) + 1
        return Box(left, top, right, bottom)


def _positions(start: int, length: int, points: int) -> list[int]:
    """Return the pixels that nearest-neighbour resizing reads along one side."""
    positions: list[int] = (start + (np.arange(points) + 0.5) * length / points).astype(int).tolist()
    return positions


def _trim(frame: Image.Image, box: Box) -> _Grid:
    grid = _Grid.sample(frame, box)
    for _ in range(_MARGIN_LAYERS):
        inner = _inside_margin(grid)
        if inner is None:
            break
        grid = _Grid.sample(frame, inner)
    return grid


def _inside_margin(grid: _Grid) -> Box | None:
    """Find what is left without a margin of one colour. A margin on any side includes one of two opposite corners.

    A white, grey or black margin may be on one side only. A coloured one must reach both corners, because a coloured
    band along one side is often part of the picture, such as the sky or a stripe of a flag.
    """
    first, last = grid.colours[:, 0, 0], grid.colours[:, -1, -1]
    if np.abs(first - last).max() <= _MARGIN_TOLERANCE:
        candidates = [first]
    else:
        candidates = [colour for colour in (first, last) if np.ptp(colour) <= _MARGIN_TOLERANCE]
    for colour in candidates:
        content = grid.content(colour, _MARGIN_TOLERANCE)
        rows, columns = np.flatnonzero(content.any(axis=1)), np.flatnonzero(content.any(axis=0))
        if len(rows):
            points = Box(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)
            inner = grid.locate(points, colour, _MARGIN_TOLERANCE)
            if inner != grid.box and min(inner.width, inner.height) >= _MIN_SIDE_PIXELS:
                return inner
    return None


def _find_picture(grid: _Grid, untrimmed: Box) -> Box | None:
    """Find the largest block of content on a flat background.

    Many ordinary memes are a photograph beside text on white, and a second picture would double their cost. So unless
    the frame has the shape of an upright phone, the block must be small, solid, and most of the frame's content.
    """
    for background in _common_colours(grid):
        content = grid.content(background, _BACKGROUND_TOLERANCE)
        block = _largest_block(content)
        share = block.area / content.size
        if not _PICTURE_SHARES[0] <= share <= _PICTURE_SHARES[1]:
            continue
        inside = int(np.count_nonzero(content[block.top : block.bottom, block.left : block.right]))
        around = int(np.count_nonzero(content)) - inside
        on_background = around <= (1 - _MIN_BACKGROUND_AROUND) * (content.size - block.area)
        on_phone = untrimmed.height >= _PHONE_ASPECT * untrimmed.width
        framed = min(block.top, len(content) - block.bottom) >= _MIN_INTERFACE_SHARE * len(content)
        small = share * grid.box.area <= (_MAX_FRAMED_SHARE if framed else _MAX_LOOSE_SHARE) * untrimmed.area
        if on_background and (on_phone or (small and inside >= max(_MIN_SOLIDITY * block.area, around))):
            picture = grid.locate(block, background, _BACKGROUND_TOLERANCE, _BLANK_LINE_SHARE)
            short, long = sorted((picture.width, picture.height))
            if short >= max(_MIN_SIDE_PIXELS, long / _MAX_PICTURE_ASPECT):
                return picture
    return None


def _common_colours(grid: _Grid) -> list[_Colours]:
    """Return the colours that could be an interface's background, counted at 5 bits a channel on a coarser grid."""
    colours = grid.colours[:, ::4, ::4].reshape(3, -1)
    red, green, blue = colours >> 3
    _, examples, counts = np.unique(red << 10 | green << 5 | blue, return_index=True, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_BACKGROUND_CANDIDATES]
    return [colours[:, examples[index]] for index in commonest if counts[index] >= _MIN_BACKGROUND_SHARE * len(red)]


def _largest_block(content: Flags) -> Box:
    """Cut at blank rows and then at blank columns, twice, keeping the longest piece. This is an XY-cut of depth 4."""
    left, top, right, bottom = 0, 0, content.shape[1], content.shape[0]
    for _ in range(2):
        start, end = _longest_run(content[top:bottom, left:right].sum(axis=1) > _BLANK_LINE_SHARE * (right - left))
        top, bottom = top + start, top + end
        start, end = _longest_run(content[top:bottom, left:right].sum(axis=0) > _BLANK_LINE_SHARE * (bottom - top))
        left, right = left + start, left + end
    return Box(left, top, right, bottom)


def _longest_run(filled: Flags) -> tuple[int, int]:
    runs = np.flatnonzero(np.diff(filled, prepend=False, append=False)).reshape(-1, 2).tolist()
    start, end = max(runs, key=lambda run: run[1] - run[0], default=(0, 0))
    return start, end


def _panels(box: Box, most: int) -> list[Box]:
    """Cover a long strip with evenly spaced squares. If that would take more than `most`, the panels get longer."""
    short, long = sorted((box.width, box.height))
    if long < _STRIP_ASPECT * short or short < _MIN_STRIP_PIXELS:
        return []
    count = min(math.ceil(long / short), most)
    length = max(short, math.ceil(long / count))
    starts = [round(index * (long - length) / (count - 1)) for index in range(count)]
    if box.height > box.width:
        return [box._replace(top=box.top + start, bottom=box.top + start + length) for start in starts]
    return [box._replace(left=box.left + start, right=box.left + start + length) for start in starts]
