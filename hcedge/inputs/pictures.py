"""Finding the parts of a frame that the image tower should see.

The tower squashes its input to a small square, so padding or an app's interface leaves little of a meme. Plain margins
hold nothing, so they are cut off, which costs no further run of the tower. Anything else around a picture might matter,
so a picture inside other surroundings, and each panel of a long strip, is scored in addition to the whole.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hcedge.arrays import Flags

# Raise this whenever a change here moves any box, because cached training features are keyed by it.
PICTURES_VERSION = 1
MAX_PICTURES = 8

_GRID_POINTS = 128  # along each side
_MIN_SIDE_PIXELS = 24
_MARGIN_TOLERANCE = 20  # in levels of 255, which allows for JPEG noise
_STRIP_ASPECT = 3
_MIN_STRIP_PIXELS = 100  # A narrower strip is a banner or a line of text, and has no panels.


_BACKGROUND_TOLERANCE = 8  # tighter than a margin's, so that a dark picture stands out from a dark interface
_MAX_SHARE_IN_APP, _MAX_SHARE = 0.85, 0.35  # of the area around the picture
_PHONE_ASPECT = 1.7
_NESTED_PICTURES = 2  # A post on a page, or a screenshot of a screenshot, holds the meme one level further in.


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
    pictures = [_trim(frame, Box(0, 0, *frame.size))]
    in_app = frame.height >= _PHONE_ASPECT * frame.width
    while len(pictures) <= _NESTED_PICTURES and (found := _find_picture(frame, pictures[0], in_app)):
        pictures.insert(0, _trim(frame, found))
        in_app = True
    return pictures + _panels(pictures[-1], MAX_PICTURES - len(pictures))


def _sample(frame: Image.Image, box: Box, columns: int = _GRID_POINTS, rows: int = _GRID_POINTS) -> Image.Image:
    return frame.resize((min(columns, box.width), min(rows, box.height)), Image.Resampling.NEAREST, box)


def _trim(frame: Image.Image, box: Box, layers: int = 2) -> Box:
    """Cut off a margin of one colour, and then a second one, which is the meme's own inside the padding.

    A margin on any side includes one of two opposite corners. A white, grey or black one may be on one side only. A
    coloured one must reach both corners, because a coloured band along one side is often the sky or a flag's stripe.
    """
    grid = _sample(frame, box)
    first, last = np.array([grid.getpixel((0, 0)), grid.getpixel((-1, -1))])
    greys = [colour for colour in (first, last) if np.ptp(colour) <= _MARGIN_TOLERANCE]
    for colour in [first] if np.abs(first - last).max() <= _MARGIN_TOLERANCE else greys:
        inner = _content(frame, box, grid, colour)
        if inner != box and min(inner.width, inner.height) >= _MIN_SIDE_PIXELS:
            return _trim(frame, inner, layers - 1) if layers > 1 else inner
    return box


def _content(frame: Image.Image, box: Box, grid: Image.Image, margin: NDArray[np.int_]) -> Box:
    """Find the box around all that differs from the margin's colour: on the grid, and then in the lines just outside.

    Exact edges give a padded meme the very pixels of the original, and so the same score.
    """
    differs = (np.abs(np.arange(256) - margin[:, None]) > _MARGIN_TOLERANCE).astype(np.uint8).tobytes()
    if not (points := grid.point(differs).getbbox()):
        return box
    sides, reach = list(box), list(box)
    for side, point in enumerate(points):
        axis, is_end = side % 2, side // 2
        step = (box[axis + 2] - box[axis]) / grid.size[axis]
        if 0 < point < grid.size[axis]:
            before, after = (int(box[axis] + (point + shift) * step) + is_end for shift in (-0.5, 0.5))
            sides[side], reach[side] = (before, after) if is_end else (after, before)
    known = Box(*sides)
    for side, name in enumerate(Box._fields):
        if reach[side] != known[side]:
            band = known._replace(**{name: reach[side], Box._fields[side - 2]: known[side]})
            lines = _sample(frame, band, **{"rows" if side % 2 else "columns": abs(reach[side] - known[side])})
            if found := lines.point(differs).getbbox():
                sides[side] = band[side % 2] + found[side]
    return Box(*sides)


def _find_picture(frame: Image.Image, box: Box, in_app: bool) -> Box | None:
    """Find the largest block of content on the commonest colour, with a little of that colour around it.

    Many ordinary memes are a photograph beside text on white, and a second picture would double their cost. So unless
    the frame is known to show an app, the block must be small, and most of the frame's content.
    """
    colours = np.asarray(_sample(frame, box)).transpose(2, 0, 1).astype(np.int16, order="C")
    red, green, blue = (few := colours[:, ::4, ::4].reshape(3, -1)) >> 3
    _, examples, counts = np.unique(red << 10 | green << 5 | blue, return_index=True, return_counts=True)
    content = np.abs(colours - few[:, examples[counts.argmax()], None, None]).max(axis=0) > _BACKGROUND_TOLERANCE
    block, (left, top) = content, (0, 0)
    for _ in range(2):  # This is an XY-cut: at blank rows and then at blank columns, keeping the longest piece.
        rows = _longest_run(block.any(axis=1))
        columns = _longest_run(block[rows].any(axis=0))
        block, left, top = block[rows, columns], left + columns.start, top + rows.start
    small = block.size / content.size * box.area <= _MAX_SHARE * frame.width * frame.height
    fits = block.size <= _MAX_SHARE_IN_APP * content.size and (in_app or (small and 2 * block.sum() >= content.sum()))
    points = np.array([[left - 1, top - 1], [left + block.shape[1] + 1, top + block.shape[0] + 1]])
    corners = box[:2] + (points / content.shape[::-1]).clip(0, 1) * (box.width, box.height)
    picture = Box(*map(int, corners.flat))
    return picture if fits and min(picture.width, picture.height) >= _MIN_SIDE_PIXELS else None


def _longest_run(filled: Flags) -> slice:
    runs = np.flatnonzero(np.diff(filled, prepend=False, append=False)).reshape(-1, 2).tolist()
    return slice(*max(runs, key=lambda run: run[1] - run[0], default=(0, 0)))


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
