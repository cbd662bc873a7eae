"""Reading lines with a PP-OCR recogniser."""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from hcedge.arrays import Floats
from hcedge.inputs.ocr.boxes import Box
from hcedge.inputs.ocr.lines import Line, is_right_to_left
from hcedge.inputs.ocr.networks import STEP, WIDEST_LINE, RunGraph
from hcedge.inputs.ocr.page import Page

# How much a line is stretched from its own proportions. The work grows with the width.
_STRETCH, _CROWDED_STRETCH = 1.2, 1.6
# CTC drops letters when they have under two steps each. Such a line is read again, wider, unless it came out well.
_CROWDED_STEPS, _CROWDED_CONFIDENCE = 2.0, 0.95

_LONGEST_PIECE = 36  # heights
_GAP_SEARCH = 4  # heights on each side of an even cut
_GAP_HEIGHT = 24  # pixels


@dataclass(frozen=True)
class PpOcrRecogniser:
    run: RunGraph
    graph: str
    height: int

    def __call__(self, page: Page, boxes: Sequence[Box]) -> list[Line]:
        lines = self._read(page, boxes, _STRETCH)
        crowded = [index for index, line in enumerate(lines) if self._is_crowded(line)]
        for index, wider in zip(crowded, self._read(page, [boxes[i] for i in crowded], _CROWDED_STRETCH), strict=True):
            lines[index] = max(lines[index], wider, key=lambda line: line.confidence * len(line.text))
        return lines

    def _read(self, page: Page, boxes: Sequence[Box], stretch: float) -> list[Line]:
        crops = [np.maximum(page.cut(box, self._steps(box, stretch) * STEP, self.height), 1) for box in boxes]
        outputs = self.run(self.graph, crops) if crops else []
        return [Line(box, *decode(symbols)) for box, symbols in zip(boxes, outputs, strict=True)]

    def _steps(self, box: Box, stretch: float) -> int:
        return min(max(round(box.length * self.height * stretch / STEP), 2), WIDEST_LINE // STEP)

    def _is_crowded(self, line: Line) -> bool:
        steps = self._steps(line.box, _STRETCH)
        return line.confidence < _CROWDED_CONFIDENCE and steps < _CROWDED_STEPS * len(line.text)


def decode(symbols: Floats) -> tuple[str, float]:
    """CTC's greedy decoding of [steps, (code point, probability)]: repeats are merged, and then blanks are dropped."""
    code_points = symbols[:, 0].astype(int)
    kept = (code_points > 0) & (np.diff(code_points, prepend=0) != 0)
    text = "".join(map(chr, code_points[kept]))
    letters = symbols[kept & (code_points != ord(" ")), 1]
    return logical_order(text.strip()), float(letters.mean()) if len(letters) else 0.0


def logical_order(text: str) -> str:
    """A recogniser reads from left to right. Reverse right-to-left text, but not the numbers and Latin words in it."""
    kinds = {"R": "R", "AL": "R", "L": "L", "EN": "L", "AN": "L"}
    classes = "".join(kinds.get(unicodedata.bidirectional(character), "-") for character in text)
    if "R" not in classes:
        return text
    backwards = is_right_to_left(text)
    if backwards:
        text, classes = text[::-1], classes[::-1]
    for run in re.finditer("L[L-]*L" if backwards else "R[R-]*R", classes):
        text = text[: run.start()] + text[run.start() : run.end()][::-1] + text[run.end() :]
    return text


def split_long(page: Page, box: Box) -> list[Box]:
    """Cut a line that is too long for the recogniser into pieces, at the widest gaps near even lengths."""
    count = math.ceil(box.length / _LONGEST_PIECE)
    if count == 1:
        return [box]
    reach = _GAP_SEARCH / box.length
    cuts = [0.0]
    for even in np.arange(1, count) / count:
        around = page.cut(box.part(even - reach, even + reach), 2 * _GAP_SEARCH * _GAP_HEIGHT, _GAP_HEIGHT)
        ink = around[_GAP_HEIGHT // 6 : -_GAP_HEIGHT // 6].std(axis=0).sum(axis=1)
        gap = cv2.blur(ink[None], (_GAP_HEIGHT // 4 + 1, 1)).argmin()
        cuts.append(even + reach * (2 * (gap + 0.5) / len(ink) - 1))
    return [box.part(start, end) for start, end in itertools.pairwise([*cuts, 1.0])]
