"""Applying a decoded frame's orientation and colours as browsers do, at a bounded working size."""

import io
import math
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from hcedge.errors import InputError

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_SOURCES = frozenset({"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"})
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # Any other mode takes an RGB profile.
_CACHED_PROFILE_BYTES = 4_000_000
_BAND_PIXELS = 2_000_000
_SRGB_GAMMAS = (0.43, 0.48)  # Browsers take a PNG's gamma within 5% of 1 / 2.2 for sRGB.


def as_seen(image: Image.Image, megapixels: float) -> Image.Image:
    """Return the frame upright and in sRGB, as RGB or, if it has transparency, as RGBA. `image` is not changed.

    A frame of more than `megapixels` is reduced by a whole factor. The result has no metadata about its appearance, so
    no later step can apply that a second time.
    """
    image.load()
    factor = math.ceil(math.sqrt(image.width * image.height / 1e6 / megapixels))
    frame = _to_srgb(_reduced(image, factor) if factor > 1 else _to_eight_bits(image), image.info.get("icc_profile"))
    if curve := _gamma_curve(image):
        frame = frame.point(curve * 3 + list(range(256)) * (frame.mode == "RGBA"))
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        frame = frame.transpose(turn)
    elif frame is image and (getattr(image, "is_animated", False) or not _ORIENTATION_SOURCES.isdisjoint(image.info)):
        frame = frame.copy()  # The next frame would overwrite it, or it has metadata to lose.
    if frame is not image:
        frame.info = {}
    return frame


def load_tiff(image: Image.Image) -> Image.Image:
    """Load a TIFF. Pillow turns it while loading, even by an orientation that only its XMP states, which is undone."""
    has_tag = ExifTags.Base.Orientation in getattr(image, "tag_v2", ())
    from_xmp = 1 if has_tag else image.getexif().get(ExifTags.Base.Orientation, 1)
    image.load()
    undo = _UPRIGHT.get({6: 8, 8: 6}.get(from_xmp, from_xmp))  # Every turn but these two is its own inverse.
    return image if undo is None else image.transpose(undo)


def _orientation(image: Image.Image) -> int:
    """Browsers read only EXIF, and not in WebP. Editors often leave a stale orientation in the other places."""
    if "exif" in image.info and image.format not in ("WEBP", "TIFF"):  # Pillow has already turned a TIFF.
        with suppress(Exception):  # Browsers ignore broken EXIF too.
            exif = Image.Exif()
            exif.load(image.info["exif"])
            return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def _reduced(image: Image.Image, factor: int) -> Image.Image:
    """Work band by band, because a conversion of the whole would take several times the frame's memory."""
    mode = _PROFILE_MODES.get(image.mode, "L" if image.mode.startswith("I") else "RGB")
    mode += "A" * image.has_transparency_data
    small = Image.new(mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = factor * math.ceil(_BAND_PIXELS / image.width / factor)
    for top in range(0, image.height, rows):
        band = _to_eight_bits(image.crop((0, top, image.width, min(top + rows, image.height))))
        small.paste(_in_mode(band, mode).reduce(factor), (0, top // factor))
    return small


def _gamma_curve(image: Image.Image) -> list[int] | None:
    """Map a PNG's levels to sRGB by its gAMA chunk, which can hide one picture and bring out another."""
    gamma = image.info.get("gamma")
    if not gamma or "srgb" in image.info or image.info.get("icc_profile") or _SRGB_GAMMAS[0] < gamma < _SRGB_GAMMAS[1]:
        return None
    light = np.linspace(0, 1, 256) ** (1 / gamma)
    levels = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return [round(255 * level) for level in levels]


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's own conversion would clip to white."""
    if image.mode in ("I", "F"):
        raise InputError("signed and 32-bit samples have no agreed white level: save the image with 8 or 16 bits")
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    grey = Image.fromarray((samples >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    has_alpha, transform = image.has_transparency_data, None
    if profile and isinstance(profile, bytes):
        build = _transform if len(profile) <= _CACHED_PROFILE_BYTES else _transform.__wrapped__
        transform = build(profile, _PROFILE_MODES.get(image.mode, "RGB"))
    if transform is None:
        return _in_mode(image, "RGBA" if has_alpha else "RGB")
    if not has_alpha:
        return transform.apply(_in_mode(image, transform.input_mode))
    layer = _in_mode(image, "RGBA")
    converted = transform.apply(layer.convert(transform.input_mode))
    converted.putalpha(layer.getchannel("A"))
    return converted


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """Build the conversion from an ICC profile to sRGB, or return None if there is nothing to convert.

    Most profiles are one of the many editions of sRGB, which move no colour by more than a level. A profile that is
    damaged, or made for another kind of image, is ignored, as in browsers.
    """
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    bands = Image.getmodebands(mode)
    colours = (np.indices([16] * bands, np.uint8) * 17).reshape(bands, -1).T
    probe = Image.frombytes(mode, (len(colours), 1), colours.tobytes())
    moved = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > 1 else None
