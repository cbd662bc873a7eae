"""Choosing the frames of a clip by their content.

A clip is a run of states, each of which lasts until something on screen changes. OCR gets the states, because text may
come word by word. The tower gets fewer. Both are chosen in one way: the state that adds least is merged into the one
that is most like it, again and again.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcedge.arrays import Floats, Pixels
from hcedge.inputs.budget import Budget
from hcedge.inputs.frame import Frame

CLIP_MEGAPIXELS = 1.05  # the working size of a clip's frame, which leaves 1280 x 720 and 1024 x 1024 as they are
THUMBNAIL = (96, 96)  # One small word changes a cell of this grid by more than a codec's noise does.

_CHANGED_LEVELS = 16
_COARSE = 3  # States are compared with one another on a grid that is this much coarser.
_MAX_STATES = 64
# A scene lasts 0.3 s, less a rounding of its timestamps, and differs from all others in this share of its area.
_SCENE_SECONDS, _SCENE_SHARE = 0.29, 0.02
# In moving footage every frame is a state. Of those that are shorter than a spoken word, OCR gets five a second.
_WORD_SECONDS, _MOTION_SECONDS = 0.12, 0.19


@dataclass
class Shown:
    """A frame or a run of like frames, with its time on screen in seconds."""

    number: int
    start: float
    seconds: float
    thumbnail: Image.Image
    render: Callable[[], Image.Image]
    """Gives the pixels at the working size, which most frames never need."""


@dataclass(frozen=True)
class Clip:
    """An upload's frames in the order of time. A still image is a clip of one."""

    frames: list[Frame]
    skipped_scenes: int = 0

    @property
    def scored(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.scored]


def choose_frames(shown: Iterable[Shown], budget: Budget) -> Clip:
    """Score the first frame, the one that the clip rests on, and each scene, as far as the budget goes.

    Frames that are no scene of their own, such as flashes and small movements, fill up to half of the room.
    """
    states, lengths = _States(), {}
    for state in _runs(shown):
        lengths[state.number] = state.seconds
        states.add(state)
        if len(states.kept) > _MAX_STATES:
            states.merge(int(states.worth().argmin()))
    readable, most = list(states.kept), budget.frames()
    while len(states.kept) > 1:
        worth = states.worth()
        if len(states.kept) <= most and worth.min() > (1 if 2 * len(states.kept) > most else 0):
            break
        states.merge(int(worth.argmin()))
    budget.spend_on_frames(len(states.kept))
    scored, frames, taken = {state.number for state in states.kept}, [], -np.inf
    for state in readable:
        if state.number in scored or lengths[state.number] >= _WORD_SECONDS or state.start >= taken + _MOTION_SECONDS:
            frames.append(Frame(state.render(), state.number, scored=state.number in scored))
            taken = state.start
    return Clip(frames, states.lost_scenes)


def _runs(shown: Iterable[Shown]) -> Iterator[Shown]:
    """Join each frame to the run before it if nothing has changed since that run's first frame."""
    run, first = None, None
    for frame in shown:
        cells = _cells(frame.thumbnail)
        if run and first is not None and not _changed(first, cells).any():
            run.seconds += frame.seconds
            continue
        if run:
            yield run
        run, first = frame, cells
    if run:
        yield run


def _cells(thumbnail: Image.Image) -> Pixels:
    """Colours are multiplied by their alpha, so that a change which nobody can see does not count."""
    return np.asarray(thumbnail.convert("RGBA").convert("RGBa")).reshape(-1, 4)


def _changed(one: Pixels, other: Pixels) -> Pixels:
    """Compare cells [..., 4]. The four flags of a cell are read as one word, which is far quicker than `any`."""
    differs = np.maximum(one, other) - np.minimum(one, other) > _CHANGED_LEVELS
    return np.asarray(differs.view(np.uint32)[..., 0] != 0)


class _States:
    """The states that are left, with the share of the area in which each two differ."""

    def __init__(self) -> None:
        self.kept: list[Shown] = []
        self.lost_scenes = 0
        self._cells: list[Pixels] = []
        self._distances = np.empty((0, 0))

    def add(self, state: Shown) -> None:
        self.kept.append(state)
        self._cells.append(_cells(state.thumbnail.reduce(_COARSE)))
        self._distances = np.pad(self._distances, (0, 1))
        self._distances[-1] = self._distances[:, -1] = _changed(np.stack(self._cells), self._cells[-1]).mean(axis=1)
        self._distances[-1, -1] = np.inf

    def worth(self) -> Floats:
        """What each state adds: 0 for a repeat, more than 1 for a scene, and most for the first and the last."""
        nearest = self._distances.min(axis=1)
        lasting = np.minimum([state.seconds / _SCENE_SECONDS for state in self.kept], 1)
        worth: Floats = 0.99 * nearest * lasting + self._is_scene()
        worth[-1] += 2 * (nearest[-1] > 0)
        worth[0] = np.inf
        return worth

    def merge(self, index: int) -> None:
        """Give a state's time to the one that is most like it, so that a scene which flickers adds up."""
        self.lost_scenes += int(self._is_scene()[index])
        self.kept[int(self._distances[index].argmin())].seconds += self.kept[index].seconds
        del self.kept[index], self._cells[index]
        self._distances = np.delete(np.delete(self._distances, index, 0), index, 1)

    def _is_scene(self) -> Floats:
        lasts = np.array([state.seconds >= _SCENE_SECONDS for state in self.kept])
        return np.asarray(lasts & (self._distances.min(axis=1) >= _SCENE_SHARE), np.float32)
