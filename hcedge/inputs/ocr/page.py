"""A frame as OCR sees it: opaque BGR pixels, from which any box can be cut at any size."""

import itertools
import math

import cv2
import numpy as np
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.inputs.frame import Frame
from hcedge.inputs.ocr.boxes import Box

# hcedge spreads memes over the cores itself. OpenCV's own pool would ignore `threads`, and does not survive a fork.
cv2.setNumThreads(0)

_BACKDROPS = np.array(list(itertools.product((128, 255, 0), repeat=3)))  # mid-grey is first, and so wins a tie
_VISIBLE_CONTRAST = 64  # levels of the channel that differs most
_OUTLINE_SAMPLES = 20_000
_HALVE_FROM = 1.8  # bilinear sampling skips pixels when it shrinks by more than this
_WARP_SIDE = 32_000  # warpAffine addresses pixels with 16 bits, so it is given only the part under a box


class Page:
    """The frame, with copies at half, a quarter and so on of its size, which are made on first use."""

    def __init__(self, frame: Frame) -> None:
        self.width, self.height = frame.image.size
        opaque = _on_backdrop(frame.image) if frame.image.mode == "RGBA" else frame.image
        boxes = (Box.upright(box.left, box.top, box.width, box.height) for box in frame.pictures)
        self.pictures = sorted(boxes, key=lambda box: -box.area)
        """The frame without its plain margins, and then any pictures or panels inside it."""
        pixels = np.frombuffer(opaque.tobytes("raw", "BGR"), np.uint8)  # PP-OCR was trained on BGR
        self._levels: list[Pixels] = [pixels.reshape(self.height, self.width, 3)]

    def level(self, halvings: int) -> Pixels:
        """The frame, halved so many times."""
        while len(self._levels) <= halvings:
            last = self._levels[-1]
            height, width = max(last.shape[0] // 2, 1), max(last.shape[1] // 2, 1)
            even = last[: 2 * height, : 2 * width]
            self._levels.append(np.asarray(cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA)))
        return self._levels[halvings]

    def cut(self, box: Box, width: int, height: int) -> Pixels:
        """The box's content, upright and scaled to [height, width, 3]."""
        excess = max(min(box.width / width, box.height / height) / _HALVE_FROM, (box.width + box.height) / _WARP_SIDE)
        halvings = max(math.floor(math.log2(excess)) + 1, 0)
        across, down = box.across / width / 2**halvings, box.down / height / 2**halvings
        first_pixel = box.origin / 2**halvings + (across + down) / 2 - 0.5  # OpenCV counts from a pixel's centre
        level = self.level(halvings)
        last = np.array(level.shape[1::-1]) - 1
        left, top = np.clip(box.corners.min(axis=0) / 2**halvings - 1, 0, last).astype(int)
        right, bottom = np.clip(box.corners.max(axis=0) / 2**halvings + 1, 0, last).astype(int) + 1
        return np.asarray(
            cv2.warpAffine(
                level[top:bottom, left:right],
                np.stack([across, down, first_pixel - (left, top)], axis=1),
                (width, height),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
        )


def _on_backdrop(frame: Image.Image) -> Image.Image:
    """Put a transparent frame on the colour against which the least of its outline vanishes."""
    layer = np.asarray(frame)
    solid = (layer[..., 3] > layer[..., 3].max() // 2).astype(np.uint8)
    outline = layer[solid > cv2.erode(solid, np.ones((3, 3), np.uint8))][:, :3]
    outline = outline[:: len(outline) // _OUTLINE_SAMPLES + 1]
    contrast = np.abs(outline[:, None] - _BACKDROPS).max(axis=2)
    red, green, blue = _BACKDROPS[(contrast < _VISIBLE_CONTRAST).sum(axis=0).argmin()].tolist()
    opaque = Image.new("RGB", frame.size, (red, green, blue))
    opaque.paste(frame, mask=frame)
    return opaque
