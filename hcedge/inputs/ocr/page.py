"""A frame as OCR sees it: opaque pixels, from which any box can be cut at any size."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.errors import UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.ocr.quads import Points, Quad

_AFFINE, _BILINEAR = Image.Transform.AFFINE, Image.Resampling.BILINEAR
_NO_ZERO = bytes.maketrans(b"\0", b"\1")
_BACKDROPS = np.array(list(itertools.product((128, 255, 0), repeat=3)))  # mid-grey is first, and so wins a tie
_VISIBLE_CONTRAST = 64  # levels of the channel that differs most
_OUTLINE_SAMPLES = 20_000
_STEPS_A_RUN = 4  # what it costs to cut any image and start a network on it


@dataclass
class Budget:
    """The work left for one upload, in the recogniser's steps. A thousand of the detector's pixels cost one."""

    steps: float

    def spend(self, runs: Sequence[float]) -> None:
        """Pay for these runs before they start."""
        self.steps -= sum(runs) + _STEPS_A_RUN * len(runs)
        if self.steps < 0:
            raise too_much_text("ocr_steps")


def too_much_text(limit: str) -> UnreadTextError:
    remedy = f"Give the caption yourself, or raise the limit {limit}"
    return UnreadTextError("the image has more text than OCR may read", remedy=remedy)


class Page:
    def __init__(self, frame: Frame, budget: Budget) -> None:
        self.frame, self.budget = frame, budget
        self.image = _on_backdrop(frame.image) if frame.image.mode == "RGBA" else frame.image
        self.whole = Quad.upright(0, 0, *frame.image.size)

    def cut(self, box: Quad, width: int, height: int) -> Pixels:
        """The box's content, upright and scaled to [height, width, 3], in the form that the networks take."""
        (left, top), (right, bottom) = box.corners.min(axis=0).tolist(), box.corners.max(axis=0).tolist()
        columns, rows = self.image.size
        if box.across[0] > 0 == box.across[1] and 0 <= left < right <= columns and 0 <= top < bottom <= rows:
            part = self.image.resize((width, height), _BILINEAR, (left, top, right, bottom), reducing_gap=1)
        else:
            left, top = (min(max(int(low) - 1, 0), side - 1) for low, side in ((left, columns), (top, rows)))
            bounds = left, top, min(max(int(right) + 2, left + 1), columns), min(max(int(bottom) + 2, top + 1), rows)
            # Sampling skips pixels when it shrinks much, so blocks of pixels are averaged first.
            block = max(int(min(box.width / width, box.height / height) + 0.2), 1)
            part = self.image.reduce(block, bounds)
            matrix = np.stack([box.across / width, box.down / height, box.origin - (left, top)], axis=1) / block
            outside = part.getpixel((0, 0))
            part = part.transform((width, height), _AFFINE, matrix.ravel().tolist(), _BILINEAR, fillcolor=outside)
        return np.frombuffer(part.tobytes("raw", "BGR").translate(_NO_ZERO), np.uint8).reshape(height, width, 3)

    def around(self, corners: Points) -> Quad:
        """The upright box around these points, as far as it lies in the frame."""
        low = corners.min(axis=0).clip(0, np.subtract(self.image.size, 1))
        return Quad.upright(*low, *corners.max(axis=0).clip(low + 1, self.image.size))


def _on_backdrop(frame: Image.Image) -> Image.Image:
    """Put a transparent frame on the colour against which the least of its outline vanishes."""
    layer = np.asarray(frame)
    solid = layer[..., 3] > layer[..., 3].max() // 2
    outline = layer[:, 1:-1][solid[:, 1:-1] & ~(solid[:, :-2] & solid[:, 2:])][:, :3]
    outline = outline[:: len(outline) // _OUTLINE_SAMPLES + 1]
    contrast = np.abs(outline[:, None] - _BACKDROPS).max(axis=2)
    red, green, blue = _BACKDROPS[(contrast < _VISIBLE_CONTRAST).sum(axis=0).argmin()].tolist()
    opaque = Image.new("RGB", frame.size, (red, green, blue))
    opaque.paste(frame, mask=frame)
    return opaque
