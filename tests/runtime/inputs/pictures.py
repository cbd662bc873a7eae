"""Generated pictures and files for the tests of decoding."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from hcedge.inputs import images
from hcedge.inputs.limits import Limits

PICTURE = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def seen(source, **limits):
    return {frame.number: np.array(frame.flat) for frame in images.frames(source, Limits(**limits))}


def chunk(name, body, damaged=False):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body) ^ damaged)


def with_chunk(png, extra, before=b"IDAT"):
    position = png.index(before) - 4
    return png[:position] + extra + png[position:]
