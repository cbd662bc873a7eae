"""Resizing a frame for the image tower."""

import numpy as np
from PIL import Image

from hcedge.arrays import Pixels


def squash(frame: Image.Image, size: int) -> Pixels:
    """Resize to the tower's square. A centre crop would cut off the meme's text."""
    return np.asarray(frame.resize((size, size), Image.Resampling.BICUBIC))
