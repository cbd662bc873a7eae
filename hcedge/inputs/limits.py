"""Bounds on the work that one meme can cause."""

from dataclasses import dataclass, fields

from hcedge.errors import InputError


@dataclass(frozen=True)
class Limits:
    """A meme past one of these limits is refused. The exception is `frames`, past which scenes are skipped."""

    file_megabytes: float = 64
    megapixels: float = 100
    caption_characters: int = 5000
    frames: int = 16
    """How many frames of a clip are scored."""
    seconds: float = 300
    """How long a video may run."""
    clip_megapixels: float = 10
    """One frame of an animation or a video. A decoder holds up to 17 of them."""
    decoded_frames: int = 20_000
    """How many frames a clip may have."""
    decoded_megapixels: float = 900
    """The work of decoding and scoring, in megapixels of H.264 video. A longer video is decoded in part."""
    ocr_steps: int = 10_000
    """The work of reading one upload, over all its frames. A character takes about two steps, as do 2,000 pixels."""
    views: int = 256
    """The scored pictures times the caption's windows."""
    side_pixels: int = 65_535
    """The width or the height. Resizing takes memory in proportion to the longer side, whatever the area."""
    scans: int = 100
    """The passes over a JPEG. An ordinary progressive file has about 10."""
    scanned_megapixels: float = 2000
    """A JPEG's scans times its megapixels."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) > 0:
                raise ValueError(f"the limit {field.name} must be above 0")

    def check(self, **amounts: float) -> None:
        """Refuse the meme if one of `amounts` is past the limit of the same name."""
        for name, amount in amounts.items():
            if amount > (limit := getattr(self, name)):
                fault = f"{amount:.10g} {name.replace('_', ' ')} is past the limit of {limit:g}"
                raise InputError(fault, code="past_limit", remedy=f"Raise the limit {name} to allow it")

    def check_size(self, width: int, height: int, *, in_clip: bool = False) -> None:
        """Refuse a frame that is empty or too large."""
        if not (width and height):
            raise InputError("the image has no pixels")
        megapixels = width * height / 1e6
        self.check(megapixels=megapixels, side_pixels=max(width, height), clip_megapixels=megapixels * in_clip)
