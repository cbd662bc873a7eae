"""Resizing a frame for the image tower."""

from functools import cache

import numpy as np
import pic_scale
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.host.progress import log

# The SIMD resize is used only for sides in this range, in multiples of the tower's size. Below it Pillow is about as
# fast and the two differ most. Above it, the SIMD resize's 16-bit weights are too coarse.
_SMALLEST_FAST_SIDE, _LARGEST_FAST_SIDE = 2, 48
_KNOWN_DIFFERENCE = 0.4  # in levels, on the probe. The gated filter gives 0.33, and other filters give 5 or more.


def squash(frame: Image.Image, size: int, *, fast: bool = False) -> Pixels:
    """Resize an RGB frame to the tower's square with a bicubic filter. A centre crop would cut off the meme's text.

    With `fast`, the same filter runs on SIMD instructions. Its pixels differ from Pillow's by about 0.15 levels on
    average, so only a variant that passed the gate with it may use it.
    """
    if fast and all(_SMALLEST_FAST_SIDE <= side / size <= _LARGEST_FAST_SIDE for side in frame.size) and _is_faithful():
        return np.asarray(pic_scale.resize(frame, (size, size), pic_scale.Resampling.CATMULL_ROM))
    return np.asarray(frame.resize((size, size), Image.Resampling.BICUBIC))


@cache
def _is_faithful() -> bool:
    """Check that the installed pic-scale is as close to Pillow as the one that bundles pass the gate with."""
    blocks = Image.fromarray(np.random.RandomState(0).randint(0, 256, (30, 30, 3), np.uint8))
    probe = blocks.resize((150, 110), Image.Resampling.NEAREST)
    fast = np.asarray(pic_scale.resize(probe, (32, 32), pic_scale.Resampling.CATMULL_ROM), int)
    if not (faithful := bool(np.abs(fast - squash(probe, 32)).mean() < _KNOWN_DIFFERENCE)):
        log.warning("pic-scale %s gives other pixels than the gate saw, so Pillow resizes", pic_scale.__version__)
    return faithful
