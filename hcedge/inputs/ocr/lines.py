"""What a recogniser made of one line, and whether that can be believed."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.quads import Quad

LEGIBLE, SURE = 0.43, 1.6
"""The merits from which a reading is believed, and from which no other reading is looked for."""
SURELY_TEXT = 0.8
"""The certainty from which a box is seldom a mere pattern."""


@dataclass(frozen=True)
class Line:
    box: Quad
    text: str
    confidence: float
    """The recogniser's mean probability for the characters other than spaces."""

    @cached_property
    def merit(self) -> float:
        """Characters for each height of the box's width, times a power of the confidence. Clean type has about 2.4.

        Confidence alone does not show that a line is in a script that the recogniser lacks, because it then gives
        spaces or a few lookalike letters, and is sure of them. The missing characters do show it.
        """
        letters = "".join(self.text.split())
        wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in letters)
        return self.confidence**4 * (len(letters) + wide) / max(self.box.length - 0.4, 0.6)

    @property
    def is_kept(self) -> bool:
        """Whether the text goes into the caption. A doubtful word is better than none, but a doubtful letter is not."""
        return self.merit >= LEGIBLE or (self.confidence >= 0.5 and len(self.text) > 2)

    @property
    def is_unread(self) -> bool:
        """Whether the box is illegible, though the detector is sure of it and it has the size and shape of a word."""
        box = self.box
        return self.merit < LEGIBLE and box.certainty >= SURELY_TEXT and box.height >= 12 and box.length >= 1.8


Recogniser = Callable[[Page, Sequence[Quad]], list[Line]]
"""Reads each of the boxes."""


def is_right_to_left(text: str) -> bool:
    """Whether most of the letters belong to a script such as Arabic or Hebrew."""
    classes = [unicodedata.bidirectional(character) for character in text]
    return classes.count("R") + classes.count("AL") > classes.count("L")
