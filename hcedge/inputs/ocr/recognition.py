"""Reading lines with a PP-OCR recogniser."""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats
from hcedge.inputs.ocr.lines import Line, is_right_to_left
from hcedge.inputs.ocr.networks import STEP, WIDEST_LINE, RunGraph
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.quads import Quad

_STRETCH = 1.2  # How much a line is widened from its own proportions. The work grows with the width.
_LONGEST_PIECE = 36  # heights
_GAP_SEARCH = 4  # heights on each side of an even cut
_GAP_HEIGHT = 24  # pixels


@dataclass(frozen=True)
class PpOcrRecogniser:
    run: RunGraph
    graph: str
    height: int

    def __call__(self, page: Page, boxes: Sequence[Quad]) -> list[Line]:
        steps = np.clip([round(box.length * self.height * _STRETCH / STEP) for box in boxes], 2, WIDEST_LINE // STEP)
        page.budget.spend(steps.sum())
        crops = [page.cut(box, count * STEP, self.height) for box, count in zip(boxes, steps.tolist(), strict=True)]
        outputs = self.run(self.graph, crops) if crops else []
        return [Line(box, *decode(symbols)) for box, symbols in zip(boxes, outputs, strict=True)]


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


def split_long(page: Page, box: Quad) -> list[Quad]:
    """Cut a line that is too long for the recogniser into pieces, at the widest gaps near even lengths."""
    count = math.ceil(box.length / _LONGEST_PIECE)
    if count == 1:
        return [box]
    reach = _GAP_SEARCH / box.length
    cuts = [0.0]
    for even in np.arange(1, count) / count:
        around = page.cut(box.part(even - reach, even + reach), 2 * _GAP_SEARCH * _GAP_HEIGHT, _GAP_HEIGHT)
        ink = around[_GAP_HEIGHT // 6 : -_GAP_HEIGHT // 6].std(axis=0).sum(axis=1)
        gap = np.convolve(ink - ink.max(), np.ones(_GAP_HEIGHT // 4 + 1), "same").argmin()
        cuts.append(even + reach * (2 * (gap + 0.5) / len(ink) - 1))
    return [box.part(start, end) for start, end in itertools.pairwise([*cuts, 1.0])]
