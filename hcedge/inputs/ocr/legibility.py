"""Judging a frame's lines as a whole: how much lettering is unread, and whether the detector should look again."""

from collections.abc import Sequence

import numpy as np

from hcedge.inputs.ocr.boxes import Box, shares_inside
from hcedge.inputs.ocr.lines import Line
from hcedge.inputs.ocr.page import Page

# A box counts as lettering if a person could read it, and if it has the shape of a word. Others are often patterns.
_LETTERING_PIXELS, _LETTERING_LENGTH = 12, 1.5
_HELD_SHARE = 0.9

# Stray marks cover little of the frame. Together they are no longer than a word, or than a watermark at the edge.
_STRAY_AREA = 0.015
_WORD_LENGTH, _WATERMARK_LENGTH = 5, 12  # heights
_EDGE = 0.15  # of the frame's side


def is_unread(line: Line) -> bool:
    return line.box.height >= _LETTERING_PIXELS and line.box.length >= _LETTERING_LENGTH and not line.is_legible


def unread_width(page: Page, lines: Sequence[Line]) -> float:
    """The total width of the lettering that nothing could read, or 0 if that is only stray marks."""
    unread = [line.box for line in lines if is_unread(line)]
    # A box around lines that were read is a panel or a paragraph that the coarse pass took for one line.
    held = shares_inside([line.box for line in lines if line.is_legible], unread) > _HELD_SHARE
    unread = [box for box, read_lines in zip(unread, held.T, strict=True) if not read_lines.any()]
    return 0.0 if _are_stray(page, unread) else sum(box.width for box in unread)


def came_out_badly(page: Page, lines: Sequence[Line]) -> bool:
    """Whether most of what was found is illegible or sideways. The detector may then have missed or merged lines."""
    bad = [line.box for line in lines if not line.is_legible or line.box.is_sideways]
    return 2 * sum(box.area for box in bad) > sum(line.box.area for line in lines) and not _are_stray(page, bad)


def _are_stray(page: Page, boxes: Sequence[Box]) -> bool:
    places = (box.corners / (page.width, page.height) for box in boxes)
    at_the_edge = all(np.minimum(corners, 1 - corners).min() < _EDGE for corners in places)
    short = sum(box.length for box in boxes) < (_WATERMARK_LENGTH if at_the_edge else _WORD_LENGTH)
    return short and sum(box.area for box in boxes) < _STRAY_AREA * page.width * page.height
