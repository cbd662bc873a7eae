"""From frames to a caption: detect the lines, read them, try again on those that are unread, and put them in order."""

from collections.abc import Iterable, Sequence

import numpy as np

from hcedge.errors import UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr.detection import find_lines
from hcedge.inputs.ocr.lines import LEGIBLE, SURE, Line, Recogniser, is_right_to_left
from hcedge.inputs.ocr.networks import RunGraph
from hcedge.inputs.ocr.page import Budget, Page
from hcedge.inputs.ocr.quads import Quad, reading_order, shares_inside
from hcedge.inputs.ocr.recognition import split_long

_BUDGET_STEPS = 12_000
_KEPT_CONFIDENCE = 0.5
_SIDEWAYS_LENGTH = 0.6  # A box that is narrower than this for its height is first read as turned text.
_TRIAL_LINES = 6
_STRAY_AREA, _EDGE = 0.015, 0.15  # A watermark covers less of the frame than this, and lies this near its edge.
# A line has not changed between frames if, at this height in pixels, none of them differs by so many levels.
_STILL_HEIGHT, _STILL_LEVELS = 16, 48


def read_frames(frames: Iterable[Frame], limits: Limits, run: RunGraph, recognisers: Sequence[Recogniser]) -> str:
    """The frames' text, one line after another. A line that stays on screen is taken once."""
    caption: list[str] = []
    budget, read, unread = Budget(_BUDGET_STEPS), 0.0, 0.0
    earlier: tuple[Page, list[Quad]] | None = None
    for page in (Page(frame, budget) for frame in frames):
        found = find_lines(page, run)
        boxes = _changed(page, found, *earlier) if earlier else found
        earlier = page, found
        lines = _read_boxes(page, boxes, recognisers)
        read += sum(line.box.width for line in lines if line.merit >= LEGIBLE)
        unread += _unread_width(page, lines)
        seen = set(caption)
        caption += [text for text in _in_order(lines) if text not in seen]
    if unread > read:
        raise UnreadTextError(
            "the image has text that OCR cannot read",
            remedy="Give the caption yourself or, if the text is in another script, "
            "add a recogniser for it with `hcedge export --ocr-script`",
        )
    limits.check(caption_characters=len(text := "\n".join(caption)))
    return text


def _read_boxes(page: Page, boxes: Sequence[Quad], recognisers: Sequence[Recogniser]) -> list[Line]:
    first, *scripts = recognisers
    boxes = [box.turned(1) if box.length < _SIDEWAYS_LENGTH else box for box in boxes]
    lines = first(page, [piece for box in boxes for piece in split_long(page, box)])
    boxes = [line.box for line in lines]
    for quarters, others in ((2, [first]), (0, scripts), (2, scripts)):
        _try_again(page, lines, [box.turned(quarters) for box in boxes], others)
    return lines


def _try_again(page: Page, lines: list[Line], boxes: Sequence[Quad], recognisers: Sequence[Recogniser]) -> None:
    """Give unread lettering to these recognisers: first the widest lines, and the rest if that helped.

    If they read most of the page, then the lines that only seemed legible before go to them too. An upside-down or a
    Cyrillic word can pass for a Latin one.
    """

    def improve(indices: Sequence[int]) -> float:
        improved = set()
        for recogniser in recognisers:
            for index, line in zip(indices, recogniser(page, [boxes[i] for i in indices]), strict=True):
                if line.merit > max(lines[index].merit, LEGIBLE):
                    lines[index] = line
                    improved.add(index)
        return sum(boxes[index].area for index in improved)

    unread = sorted((index for index, line in enumerate(lines) if line.is_unread), key=lambda i: -boxes[i].width)
    doubtful = [index for index, line in enumerate(lines) if line.merit < SURE and not line.is_unread]
    sure_area = sum(line.box.area for line in lines if line.merit >= SURE)
    if (gained := improve(unread[:_TRIAL_LINES])) and gained + improve(unread[_TRIAL_LINES:]) > sure_area:
        improve(doubtful)


def _unread_width(page: Page, lines: Sequence[Line]) -> float:
    """The total width of the lettering that nothing could read, or 0 if that is only stray marks."""
    unread = [line.box for line in lines if line.is_unread]
    # A box around lines that were read is a panel or a paragraph that the coarse pass took for one line.
    held = shares_inside([line.box for line in lines if line.merit >= LEGIBLE], unread) > 0.9
    unread = [box for box, read_lines in zip(unread, held.T, strict=True) if not read_lines.any()]
    places = np.array([box.corners for box in unread]).reshape(-1, 8) / (page.image.size * 4)
    at_the_edge = (np.minimum(places, 1 - places).min(axis=1) < _EDGE).all()
    is_stray = at_the_edge and sum(box.area for box in unread) < _STRAY_AREA * page.whole.area
    return 0.0 if is_stray else sum(box.width for box in unread)


def _in_order(lines: Sequence[Line]) -> list[str]:
    kept = [line for line in lines if line.confidence >= _KEPT_CONFIDENCE]
    right_to_left = is_right_to_left("".join(line.text for line in kept))
    return [kept[index].text for index in reading_order([line.box for line in kept], right_to_left=right_to_left)]


def _changed(page: Page, boxes: Sequence[Quad], earlier_page: Page, earlier_boxes: Sequence[Quad]) -> list[Quad]:
    """The boxes of an animation's frame that were not there, with the same pixels, in the frame before."""

    def is_still(box: Quad) -> bool:
        scale = _STILL_HEIGHT / box.thickness
        now, before = (p.cut(box, round(box.width * scale), round(box.height * scale)) for p in (page, earlier_page))
        return bool(np.abs(now.astype(int) - before).max() < _STILL_LEVELS)

    found_before = shares_inside(boxes, earlier_boxes).sum(axis=1) > 0.5
    return [box for box, found in zip(boxes, found_before, strict=True) if not (found and is_still(box))]
