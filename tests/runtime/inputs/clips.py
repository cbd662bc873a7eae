"""Generated animations and videos."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from hcedge.inputs import images
from hcedge.inputs.budget import Budget
from hcedge.inputs.limits import Limits
from tests.runtime.inputs.pictures import encoded

CODECS = {"h264": ("mp4", "libx264"), "vp9": ("webm", "libvpx-vp9"), "vp8": ("webm", "libvpx")}


def scene(seed, size=(96, 64)):
    return np.asarray(
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)).resize(size, 0)
    )


def clip(kind, frames, milliseconds=100, *, adjust=None, target=None, **options):
    """Encode arrays as a video or an animation. `adjust` gets the file and its stream before anything is written."""
    durations = np.broadcast_to(milliseconds, len(frames)).tolist()
    if kind in ("GIF", "PNG", "WEBP"):
        first, *rest = map(Image.fromarray, frames)
        return encoded(first, kind, save_all=True, append_images=rest, duration=durations, lossless=True)
    container, codec = CODECS.get(kind, ("matroska", kind))
    output = str(target) if target else io.BytesIO()
    with av.open(output, "w", format=container, options={"movflags": "faststart"} if target else {}) as file:
        stream = add_track(file, codec, frames[0], durations[-1], **options)
        if adjust:
            adjust(file, stream)
        write_track(file, stream, frames, durations)
    return target.read_bytes() if target else output.getvalue()


def add_track(file, codec, first, milliseconds=100, **options):
    options = {"crf": "18", "b": "1M", "threads": "1", "deadline": "realtime"} | options
    stream = file.add_stream(codec, rate=Fraction(1000, milliseconds), options=options)
    encoder = stream.codec_context
    encoder.height, encoder.width, encoder.time_base = *first.shape[:2], Fraction(1, 1000)
    encoder.pix_fmt = "yuva420p" if first.shape[2] == 4 else "yuv420p"
    return stream


def write_track(file, stream, frames, durations):
    for pixels, start in zip(frames, np.cumsum([0, *durations]), strict=False):
        frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
        frame.pts = int(start)
        file.mux(stream.encode(frame))
    file.mux(stream.encode())


def decoded(data, **limits):
    return images.decode(data, Budget(Limits(**limits)))


def shows(frame, pixels):
    return frame.flat.size == pixels.shape[1::-1] and np.abs(np.asarray(frame.flat, int) - pixels).mean() < 8


def scores(result, pixels):
    return any(shows(frame, pixels) for frame in result.scored)
