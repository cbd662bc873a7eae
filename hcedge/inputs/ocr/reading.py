"""From frames to a caption: detect the lines, read them, try again on those that are unread, and put them in order."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from PIL import Image

from hcedge.bundle.ocr import RECOGNISER, Script
from hcedge.errors import UnreadTextError
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr.boxes import Box, reading_order, shares_inside
from hcedge.inputs.ocr.detection import find_lines
from hcedge.inputs.ocr.lines import Line, Recogniser, is_right_to_left
from hcedge.inputs.ocr.networks import LINE_HEIGHT, SCRIPT_LINE_HEIGHT, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.recognition import PpOcrRecogniser, split_long
from hcedge.inputs.ocr.tesseract import TesseractRecogniser

_CHARACTERS_PER_HEIGHT = 2.2  # a low estimate, so that no caption within the limit is refused
_KEPT_CONFIDENCE = 0.5
_SIDEWAYS_LENGTH = 0.6  # a box that is narrower than this for its height is first read as turned text

# A box counts as lettering if a person could read it, and if it has the shape of a word. Others are often patterns.
_LETTERING_PIXELS, _LETTERING_LENGTH = 12, 1.5
# Unread lettering is a stray mark if it is both short (in heights) and small (as a share of the frame).
_STRAY_LENGTH, _STRAY_AREA = 12, 0.015

# The detector's further tries on a frame that came out badly: turned by so many quarters, and zoomed by so much.
_SECOND_LOOKS = ((1, 1.0), (0, 1.6))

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


def read_frames(frames: Iterable[Image.Image], limits: Limits, run: RunGraph, recognisers: Sequence[Recogniser]) -> str:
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
            if _deserves_second_look(lines):
                boxes = find_lines(page, run, quarters, zoom)
                _check_amount(boxes, limits, characters)
                lines = max(lines, _read_boxes(page, boxes, recognisers), key=_legible_characters)
        characters += _characters([line.box for line in lines])
        read += sum(line.box.width for line in lines if line.is_legible)
        unread += _unread_width(page, lines)
        seen = set(caption)
        caption += [text for text in _in_order(lines) if text not in seen]
    if unread > read:
        raise UnreadTextError(
            "the image has text that OCR cannot read. Give the caption yourself or, if the text is in another script, "
            "add a recogniser for it with `hcedge export --ocr-script`"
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


def _deserves_second_look(lines: Sequence[Line]) -> bool:
    """Whether most of what was found is illegible or sideways. The detector may then have missed or merged lines."""
    good = sum(line.box.area for line in lines if line.is_legible and not line.box.is_sideways)
    return sum(line.box.area for line in lines) > 2 * good


def _legible_characters(lines: Sequence[Line]) -> float:
    return sum(line.confidence * len(line.text) for line in lines if line.is_legible)


def _try_again(
    page: Page, lines: Sequence[Line], boxes: Sequence[Box], recognisers: Sequence[Recogniser]
) -> list[Line]:
    """Give unread lettering to these recognisers.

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

    unread = [index for index, line in enumerate(lines) if _is_lettering(line.box) and not line.is_legible]
    if improve(unread) > sum(line.box.area for index, line in enumerate(lines) if line.is_sure and index not in unread):
        improve([index for index, line in enumerate(lines) if not line.is_sure and index not in unread])
    return lines


def _is_lettering(box: Box) -> bool:
    return box.height >= _LETTERING_PIXELS and box.length >= _LETTERING_LENGTH


def _unread_width(page: Page, lines: Sequence[Line]) -> float:
    """The total width of the lettering that nothing could read, or 0 if that is a stray mark such as a watermark."""
    unread = [line.box for line in lines if _is_lettering(line.box) and not line.is_legible]
    area = sum(box.area for box in unread)
    stray = sum(box.length for box in unread) < _STRAY_LENGTH and area < _STRAY_AREA * page.width * page.height
    return 0.0 if stray else sum(box.width for box in unread)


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
