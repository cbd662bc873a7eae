"""From frames to a caption: detect the lines, read them, try again on those that are unread, and put them in order."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from hcedge.bundle.ocr import RECOGNISER, Script
from hcedge.errors import UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr.boxes import Box, reading_order, shares_inside
from hcedge.inputs.ocr.detection import find_lines
from hcedge.inputs.ocr.legibility import came_out_badly, is_unread, unread_width
from hcedge.inputs.ocr.lines import Line, Recogniser, is_right_to_left
from hcedge.inputs.ocr.networks import LINE_HEIGHT, SCRIPT_LINE_HEIGHT, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.recognition import PpOcrRecogniser, split_long
from hcedge.inputs.ocr.tesseract import TesseractRecogniser

_CHARACTERS_PER_HEIGHT = 2.2  # a low estimate, so that no caption within the limit is refused
_KEPT_CONFIDENCE = 0.5
_SIDEWAYS_LENGTH = 0.6  # a box that is narrower than this for its height is first read as turned text

# The detector's further tries on a frame that came out badly: turned by so many quarters, and zoomed by so much.
_SECOND_LOOKS = ((1, 1.0), (0, 1.6))
# These two bound the work on a frame that is full of text which nothing can read.
_SECOND_LOOK_CHARACTERS, _TRIAL_LINES = 1000, 6

# A line has not changed between frames if, at this height in pixels, none of them differs by so many levels.
_STILL_HEIGHT, _STILL_LEVELS = 16, 48


def recognisers_for(
    run: RunGraph, scripts: Sequence[Script], tesseract_model: Callable[[Script], bytes]
) -> list[Recogniser]:
    """The first recogniser, and then one for each further script."""
    further: list[Recogniser] = [
        PpOcrRecogniser(run, script.graph, SCRIPT_LINE_HEIGHT)
        if script.engine == "pp-ocr"
        else TesseractRecogniser(partial(tesseract_model, script))
        for script in scripts
    ]
    return [PpOcrRecogniser(run, RECOGNISER, LINE_HEIGHT), *further]


def read_frames(frames: Iterable[Frame], limits: Limits, run: RunGraph, recognisers: Sequence[Recogniser]) -> str:
    """The frames' text, one line after another. A line that stays on screen is taken once."""
    caption: list[str] = []
    characters, read, unread = 0.0, 0.0, 0.0
    earlier: tuple[Page, list[Box]] | None = None
    for page in map(Page, frames):
        found = find_lines(page, run)
        boxes = _changed(page, found, *earlier) if earlier else found
        earlier = page, found
        _check_amount(boxes, limits, characters)
        lines = _read_boxes(page, boxes, recognisers)
        for quarters, zoom in _SECOND_LOOKS:
            if came_out_badly(page, lines) and _characters(boxes) < _SECOND_LOOK_CHARACTERS:
                boxes = find_lines(page, run, quarters, zoom)
                _check_amount(boxes, limits, characters)
                lines = max(lines, _read_boxes(page, boxes, recognisers), key=_legible_characters)
        characters += _characters([line.box for line in lines])
        read += sum(line.box.width for line in lines if line.is_legible)
        unread += unread_width(page, lines)
        seen = set(caption)
        caption += [text for text in _in_order(lines) if text not in seen]
    if unread > read:
        raise UnreadTextError(
            "the image has text that OCR cannot read",
            remedy="Give the caption yourself or, if the text is in another script, "
            "add a recogniser for it with `hcedge export --ocr-script`",
        )
    return "\n".join(caption)


def _characters(boxes: Sequence[Box]) -> float:
    return _CHARACTERS_PER_HEIGHT * sum(max(box.length, 1 / box.length) for box in boxes)


def _check_amount(boxes: Sequence[Box], limits: Limits, earlier_characters: float) -> None:
    """Refuse dense text before it is recognised, because that work grows with its amount."""
    limits.check(caption_characters=round(earlier_characters + _characters(boxes)))


def _read_boxes(page: Page, boxes: Sequence[Box], recognisers: Sequence[Recogniser]) -> list[Line]:
    first, *scripts = recognisers
    boxes = [box.turned(1) if box.length < _SIDEWAYS_LENGTH else box for box in boxes]
    boxes = [piece for box in boxes for piece in split_long(page, box)]
    lines = first(page, boxes)
    for quarters, others in ((2, [first]), (0, scripts), (2, scripts)):
        lines = _try_again(page, lines, [box.turned(quarters) for box in boxes], others)
    return lines


def _legible_characters(lines: Sequence[Line]) -> float:
    return sum(line.confidence * len(line.text) for line in lines if line.is_legible)


def _try_again(
    page: Page, lines: Sequence[Line], boxes: Sequence[Box], recognisers: Sequence[Recogniser]
) -> list[Line]:
    """Give unread lettering to these recognisers: first the widest lines, and the rest if that helped.

    If they read most of the page, then the lines that only seemed legible before go to them too. An upside-down or a
    Cyrillic word can pass for a Latin one.
    """
    lines = list(lines)

    def improve(indices: Sequence[int]) -> float:
        improved = set()
        for recogniser in recognisers:
            for index, line in zip(indices, recogniser(page, [boxes[i] for i in indices]), strict=True):
                if line.merit > lines[index].merit and line.is_legible:
                    lines[index] = line
                    improved.add(index)
        return sum(boxes[index].area for index in improved)

    unread = sorted((index for index, line in enumerate(lines) if is_unread(line)), key=lambda i: -boxes[i].width)
    doubtful = [index for index, line in enumerate(lines) if not (line.is_sure or is_unread(line))]
    sure_area = sum(line.box.area for line in lines if line.is_sure)
    if (gained := improve(unread[:_TRIAL_LINES])) and gained + improve(unread[_TRIAL_LINES:]) > sure_area:
        improve(doubtful)
    return lines


def _in_order(lines: Sequence[Line]) -> list[str]:
    kept = [line for line in lines if line.confidence >= _KEPT_CONFIDENCE]
    right_to_left = is_right_to_left("".join(line.text for line in kept))
    return [kept[index].text for index in reading_order([line.box for line in kept], right_to_left=right_to_left)]


def _changed(page: Page, boxes: Sequence[Box], earlier_page: Page, earlier_boxes: Sequence[Box]) -> list[Box]:
    """The boxes of an animation's frame that were not there, with the same pixels, in the frame before."""

    def is_still(box: Box) -> bool:
        scale = _STILL_HEIGHT / box.thickness
        now, before = (p.cut(box, round(box.width * scale), round(box.height * scale)) for p in (page, earlier_page))
        return bool(np.abs(now.astype(int) - before).max() < _STILL_LEVELS)

    found_before = shares_inside(boxes, earlier_boxes).sum(axis=1) > 0.5
    return [box for box, found in zip(boxes, found_before, strict=True) if not (found and is_still(box))]
