"""Resizing a frame for the image tower."""

import numpy as np
import pic_scale
from PIL import Image

from hcedge.arrays import Pixels

# The SIMD resize is used only for sides in this range, in multiples of the tower's size. Below it Pillow is about as
# fast and the two differ most. Above it, the SIMD resize's 16-bit weights are too coarse.
_SMALLEST_FAST_SIDE, _LARGEST_FAST_SIDE = 2, 48


def squash(frame: Image.Image, size: int, *, fast: bool = False) -> Pixels:
    """Resize an RGB frame to the tower's square with a bicubic filter. A centre crop would cut off the meme's text.

    With `fast`, the same filter runs on SIMD instructions. Its pixels differ from Pillow's by about 0.15 levels on
    average, so only a variant that passed the gate with it may use it.
    """
    if fast and all(_SMALLEST_FAST_SIDE <= side / size <= _LARGEST_FAST_SIDE for side in frame.size):
        return np.asarray(pic_scale.resize(frame, (size, size), pic_scale.Resampling.CATMULL_ROM))
    return np.asarray(frame.resize((size, size), Image.Resampling.BICUBIC))
