"""Reading lines with a PP-OCR recogniser."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats
from hcedge.inputs.ocr.lines import Line, is_right_to_left
from hcedge.inputs.ocr.networks import LINE_HEIGHT, LINE_STEPS, STEP, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.quads import Quad

# The work grows with a line's width, so a line gets few steps for each height of its length. CTC drops letters that
# have too few steps each, so a line of condensed type that comes out unsure is read again, wider.
_STEPS_A_HEIGHT = 4.4
_CROWDED_STEPS, _ROOMY_STEPS, _UNSURE = 2.3, 3.0, 0.97


@dataclass(frozen=True)
class PpOcrRecogniser:
    run: RunGraph
    graph: str
    height: int

    def __call__(self, page: Page, boxes: Sequence[Quad]) -> list[Line]:
        widths = [box.length * _STEPS_A_HEIGHT * self.height / LINE_HEIGHT for box in boxes]
        lines = self._read(page, boxes, widths)
        crowded = [
            index
            for index, (line, steps) in enumerate(zip(lines, map(_whole_steps, widths), strict=True))
            if line.confidence < _UNSURE and steps < _CROWDED_STEPS * len(line.text)
        ]
        wider = self._read(page, [boxes[i] for i in crowded], [_ROOMY_STEPS * len(lines[i].text) for i in crowded])
        for index, line in zip(crowded, wider, strict=True):
            lines[index] = max(lines[index], line, key=lambda line: line.merit)
        return lines

    def _read(self, page: Page, boxes: Sequence[Quad], widths: Sequence[float]) -> list[Line]:
        page.budget.spend(steps := list(map(_whole_steps, widths)))
        crops = [page.cut(box, count * STEP, self.height) for box, count in zip(boxes, steps, strict=True)]
        outputs = self.run(self.graph, crops) if crops else []
        return [Line(box, *decode(symbols)) for box, symbols in zip(boxes, outputs, strict=True)]


def _whole_steps(wanted: float) -> int:
    return next((steps for steps in LINE_STEPS if steps >= wanted), LINE_STEPS[-1])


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
