"""One allowance for all that an upload costs besides OCR: decoding, the image tower and a long caption.

Costs are estimated from what a file states, and never timed, so a file gets the same result on every machine. The unit
is the time to decode one megapixel of H.264. An ordinary upload with no caption costs about 70 of those. The prices
are for the slowest files of each kind that `benchmarks/costly.py` finds. They also bound memory, since a format that
holds several copies of a frame has a high price for a pixel.
"""

from PIL import Image

from hcedge.errors import InputError
from hcedge.inputs.limits import Limits

_FREE_FRAMES = 8
_FRAME_COST = 25  # two runs of the image tower
WINDOW_COST = 8  # one run of the text tower on a full window
SCAN_COST = 0.4  # one pass over a megapixel of a JPEG
READ_COST = 0.001  # Pillow walks a file's chunks and blocks in Python.
STEP_COST = 0.15  # what any frame of a clip costs, however small

# For each decoder, the price of a megapixel and that of a megabyte.
PRICES = {
    "JPEG": (3, 10),
    "PNG": (11, 6),
    "GIF": (5, 4),
    "WEBP": (20, 12),
    "BMP": (5, 2),
    "TIFF": (16, 25),
    "AVIF": (16, 40),
    "HEIF": (14, 30),
    "h264": (1, 35),
    "mpeg4": (1, 20),
    "hevc": (1.4, 45),
    "vp8": (1.4, 35),
    "vp9": (1.4, 40),
    "libdav1d": (2, 50),
}
_ANIMATION_PRICES = {"GIF": 3.5, "PNG": 9, "WEBP": 6, "AVIF": 6}  # A clip's frames are too small to strain memory.
_PROFILE_PRICES = (6, 10)  # Converting colours takes this much more for a megapixel, and for a megabyte of the profile.


class Budget:
    """What is left of the limit `decoded_megapixels` for one upload."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.left = limits, limits.decoded_megapixels

    def spend(self, cost: float) -> None:
        """Pay for work before it is done, or refuse the upload."""
        self.left -= cost
        if self.left < 0:
            limit = self.limits.decoded_megapixels
            raise InputError(
                f"the upload would take as much work as {limit - self.left:.0f} megapixels of video or more, "
                f"which is past the limit of {limit:g}",
                code="past_limit",
                remedy="Raise the limit decoded_megapixels to allow it",
            )

    def frames(self) -> int:
        """How many frames there is room to score. Some are free, so that a file cannot use up their share."""
        return min(self.limits.frames, _FREE_FRAMES + int(self.left / _FRAME_COST))

    def spend_on_frames(self, count: int) -> None:
        self.spend(_FRAME_COST * max(count - _FREE_FRAMES, 0))


def animation_cost(image: Image.Image) -> float:
    """The cost of one frame of an animation."""
    megapixels, profile = image.width * image.height / 1e6, image.info.get("icc_profile") or b""
    colours = _PROFILE_PRICES[0] * min(megapixels, 1) + _PROFILE_PRICES[1] * len(profile) / 1e6 if profile else 0
    return STEP_COST + _ANIMATION_PRICES[image.format or ""] * megapixels + colours
