"""A frame as OCR sees it: opaque pixels, from which any box can be cut at any size."""

import itertools
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.errors import UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.ocr.quads import Quad

_BACKDROPS = np.array(list(itertools.product((128, 255, 0), repeat=3)))  # mid-grey is first, and so wins a tie
_VISIBLE_CONTRAST = 64  # levels of the channel that differs most
_OUTLINE_SAMPLES = 20_000


@dataclass
class Budget:
    """The work left for one upload, in the recogniser's steps. A thousand of the detector's pixels cost one."""

    steps: float

    def spend(self, steps: float) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise UnreadTextError("the image has more text than OCR may read", remedy="Give the caption yourself")


class Page:
    def __init__(self, frame: Frame, budget: Budget) -> None:
        self.frame, self.budget = frame, budget
        self.image = _on_backdrop(frame.image) if frame.image.mode == "RGBA" else frame.image
        self.whole = Quad.upright(0, 0, *frame.image.size)

    def cut(self, box: Quad, width: int, height: int) -> Pixels:
        """The box's content, upright and scaled to [height, width, 3], in the form that the networks take."""
        low = np.clip(box.corners.min(axis=0) - 1, 0, np.subtract(self.image.size, 1)).astype(int)
        high = np.clip(box.corners.max(axis=0) + 2, low + 1, self.image.size).astype(int)
        # Bilinear sampling skips pixels when it shrinks much, so blocks of pixels are averaged first.
        block = max(int(min(box.width / width, box.height / height) + 0.2), 1)
        part = self.image.reduce(block, (*low.tolist(), *high.tolist()))
        matrix = np.stack([box.across / width, box.down / height, box.origin - low], axis=1) / block
        part = part.transform(
            (width, height), Image.Transform.AFFINE, [*matrix.flat], Image.Resampling.BILINEAR, 1, part.getpixel((0, 0))
        )
        return np.frombuffer(part.tobytes("raw", "BGR"), np.uint8).reshape(height, width, 3).clip(1, 255)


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
