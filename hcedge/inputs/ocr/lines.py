"""What a recogniser made of one line, and whether that can be believed."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hcedge.inputs.ocr.boxes import Box

if TYPE_CHECKING:
    from hcedge.inputs.ocr.page import Page

# A legible line has at least one of these pairs of confidence and density. The first is for blurred or ornate type, and
# the last for widely spaced type.
_LEGIBLE = ((0.6, 2.0), (0.75, 1.0), (0.95, 0.5))
_SURE_CONFIDENCE, _SURE_DENSITY = 0.97, 1.7
_END_MARGINS = 0.4  # of a box, in heights


@dataclass(frozen=True)
class Line:
    box: Box
    text: str
    confidence: float
    """The recogniser's mean probability for the characters other than spaces."""

    @cached_property
    def density(self) -> float:
        """Characters for each height of the box's width, times the confidence. Latin type has about 2.4.

        Confidence alone does not show that a line is in a script that the recogniser lacks, because it then gives
        spaces or a few lookalike letters, and is sure of them. The missing characters do show it.
        """
        widths = (
            2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in "".join(self.text.split())
        )
        return self.confidence * sum(widths) / max(self.box.length - _END_MARGINS, 1 - _END_MARGINS)

    @property
    def is_legible(self) -> bool:
        return any(self.confidence >= confidence and self.density >= density for confidence, density in _LEGIBLE)

    @property
    def merit(self) -> tuple[bool, float]:
        """Ranks the readings of one box. A reading gains from more characters, but far more from confidence."""
        return self.is_legible, self.confidence**2 * self.density

    @property
    def is_sure(self) -> bool:
        return self.confidence >= _SURE_CONFIDENCE and self.density >= _SURE_DENSITY


Recogniser = Callable[["Page", Sequence[Box]], list[Line]]
"""Reads each of the boxes."""


def is_right_to_left(text: str) -> bool:
    """Whether most of the letters belong to a script such as Arabic or Hebrew."""
    classes = [unicodedata.bidirectional(character) for character in text]
    return classes.count("R") + classes.count("AL") > classes.count("L")
