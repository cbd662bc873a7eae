"""Joining the lines of an upload's frames into one caption."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.inputs.ocr.lines import Line, is_right_to_left
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.quads import Quad, reading_order, shares_inside

_COMPARED_HEIGHT, _COMPARED_WINDOW = 24, 8  # pixels
_MIDDLE_ROWS = slice(4, 20)
# A window has changed if this share of its edges has. These hold on a still and on a moving background.
_CHANGED_SHARES = (0.05, 0.25)
_SHORTEST_TYPED = 4  # letters


@dataclass(frozen=True)
class _Shown:
    """A line that is on screen."""

    line: Line
    page: Page
    """The page on which it was read."""
    place: int | None
    """Its place in the caption, if it has one."""


class Transcript:
    """The caption so far. A line is taken each time that it comes on screen, and is not read again while it stays."""

    def __init__(self) -> None:
        self._caption: list[str] = []
        self._pages: list[Page] = []
        self._before: list[_Shown] = []
        self._shown: list[_Shown] = []

    @property
    def text(self) -> str:
        return "\n".join(self._caption)

    def turn_to(self, page: Page) -> None:
        """Start on the next frame, with the lines that it still shows."""
        self._pages, self._before = [*self._pages[-1:], page], self._shown
        self._shown = [shown for shown in self._before if not _differs(shown.line.box, shown.page, page)]

    def has_changed(self, box: Quad) -> bool:
        """Whether this part of the frame looks different from the frame before."""
        return len(self._pages) < 2 or _differs(box, *self._pages)

    def not_yet_read(self, boxes: Sequence[Quad]) -> list[Quad]:
        known = shares_inside(boxes, [shown.line.box for shown in self._shown]).sum(axis=1) > 0.5
        return [box for box, is_known in zip(boxes, known, strict=True) if not is_known or self.has_changed(box)]

    def add(self, lines: Sequence[Line]) -> list[Line]:
        """Take the lines that were read on this frame, and return all that it shows."""
        covered = shares_inside([shown.line.box for shown in self._shown], [line.box for line in lines]).sum(axis=1)
        self._shown = [shown for shown, share in zip(self._shown, covered, strict=True) if share < 0.5]
        staying = {shown.place for shown in self._shown}
        gone = [shown.place for shown in self._before if shown.place is not None and shown.place not in staying]
        kept = [line for line in lines if line.is_kept]
        self._shown += [_Shown(line, self._pages[-1], None) for line in lines if not line.is_kept]
        right_to_left = is_right_to_left("".join(line.text for line in kept))
        for index in reading_order([line.box for line in kept], right_to_left=right_to_left):
            self._shown.append(_Shown(kept[index], self._pages[-1], self._take(kept[index].text, gone)))
        return [shown.line for shown in self._shown]

    def _take(self, text: str, gone: list[int]) -> int:
        """Put a line in the caption. One that only moved or grew takes the place of its earlier form."""
        for place in gone:
            if _continues(text, self._caption[place]):
                gone.remove(place)
                self._caption[place] = text
                return place
        self._caption.append(text)
        return len(self._caption) - 1


def _continues(text: str, earlier: str) -> bool:
    """Whether the text is the earlier one, perhaps with more after it. "IT" after "I" is a new word, though."""
    now, before = ("".join(filter(str.isalnum, part.casefold())) for part in (text, earlier))
    grew = now.startswith(before) and (len(before) >= _SHORTEST_TYPED or text.startswith(f"{earlier} "))
    return now == before or grew


def _differs(box: Quad, first: Page, second: Page) -> bool:
    """Whether the lettering in a box has changed. Only its sharpest edges count, so footage may move behind it."""
    box = box if box.length >= 1 else box.turned(1)
    width = _COMPARED_WINDOW * round(box.length * _COMPARED_HEIGHT / _COMPARED_WINDOW)
    first.budget.steps -= 1 + box.length / 20  # The next run checks what is left.
    middles = [
        page.cut(box, width, _COMPARED_HEIGHT)[_MIDDLE_ROWS].sum(axis=2, dtype=float) for page in (first, second)
    ]
    edges = np.gradient(middles, axis=2)
    weak = np.abs(edges).max() / 3
    ours, theirs = edges - edges.clip(-weak, weak)
    change, energy = (
        squares.sum(axis=0).reshape(-1, _COMPARED_WINDOW).sum(axis=1)
        for squares in ((ours - theirs) ** 2, ours**2 + theirs**2)
    )
    shares = change / np.maximum(energy, energy.mean() + 1)
    return bool(shares.max() > np.clip(10 * np.sort(shares)[len(shares) // 2], *_CHANGED_SHARES))
