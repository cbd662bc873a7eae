"""Search for the uploads that cost most within the default limits.

    python benchmarks/costly.py BUNDLE MEMES FOLDER [--only NAME]... [--captioned]

MEMES is a folder of full-size memes, whose mean CPU time with no caption is the unit. Each kind of file is written to
FOLDER at the largest size that the budget admits, and scored in a process of its own, for its peak memory. Files that
are already in FOLDER are scored too. `--captioned` leaves OCR out, and shows what decoding and the towers take.
"""

import io
import math
import multiprocessing
import resource
import struct
import time
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import click
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageDraw

from hcedge import Classifier, InputError, Limits
from hcedge.inputs import budget

LIMITS = Limits()
ROOM = 0.97 * LIMITS.decoded_megapixels


def side(price):
    """The side of the largest square that the limits admit at this price for a megapixel."""
    return int(1000 * math.sqrt(min(ROOM / price, 0.99 * LIMITS.megapixels)))


def saved(image, kind, **options):
    pillow_heif.register_heif_opener()
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def blocks(size, seed, cells=9):
    colours = np.random.default_rng(seed).integers(256, size=(cells, cells, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def lettered(size, seed, lines):
    image = blocks(size, seed)
    for line in range(lines):
        text = f"line {line} of page {seed} says that the kettle is on"
        ImageDraw.Draw(image).text(
            (8, line * size[1] / lines), text, "white", font_size=size[0] / 26, stroke_width=2, stroke_fill="black"
        )
    return image


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def paeth_png(bits):
    """Paeth is the slowest filter, and a repeated row of noise keeps the file small and the branches unpredictable."""
    length = side(budget.PRICES["PNG"][0] * bits / 8 + 0.3)
    row, packer = b"\4" + np.random.default_rng(0).bytes(1000) * (length * bits // 2000 + 1), zlib.compressobj(6)
    body = b"".join(packer.compress(row[: 1 + length * bits // 2]) for _ in range(length)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">2I5B", length, length, bits, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def tiny_chunks():
    data = saved(blocks((64, 64), 0), "PNG")
    return data[:33] + chunk(b"IDAT", b"") * int(ROOM / budget.READ_COST / 3.1) + data[33:]


def scanned_jpeg(scans):
    length = side(budget.PRICES["JPEG"][0] + 8 + budget.SCAN_COST * scans + 0.2)
    data = saved(Image.new("CMYK", (length, length)), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * (scans - data.count(b"\xff\xda")) + data[-2:]


def flat(kind, mode, **options):
    length = side(budget.PRICES[kind][0] * (1.5 if mode == "RGBA" and kind in ("AVIF", "HEIF") else 1) + 0.3)
    return saved(Image.new(mode, (length, length), (9, 99, 199, 200)[: len(mode)]), kind, **options)


def animation(kind, length, lines=0, **options):
    """Forty scenes, and then a dot that moves until the budget is spent."""
    probe = Image.new("RGB", (length, length))
    probe.format, probe.info = kind, options
    count = min(int(0.9 * ROOM / budget.animation_cost(probe)), LIMITS.decoded_frames)
    frames = [
        lettered((length, length), seed, lines).quantize(64, Image.Quantize.FASTOCTREE)
        for seed in range(min(count, 40))
    ]
    for number in range(count - len(frames)):
        frames.append(frames[-1].copy())
        frames[-1].paste(number % 64, (0, 0, length // 4, length // 4))
    frames = frames if kind == "GIF" else [frame.convert("RGBA") for frame in frames]
    return saved(frames[0], kind, save_all=True, append_images=frames[1:], duration=400, **options)


def video(container, codec, size, seconds, pixels="yuv420p", grain=0, **options):
    """One second of panning footage with two cuts is encoded, and its packets are repeated."""
    with av.open(data := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=30, options=options)
        stream.width, stream.height, stream.pix_fmt, stream.time_base = *size, pixels, Fraction(1, 30)
        packets, rng = [], np.random.default_rng(0)
        for number in range(30):
            scene = lettered((size[0] + 64, size[1]), number // 10, 3).crop((number, 0, number + size[0], size[1]))
            frame = np.asarray(scene) ^ rng.integers(grain + 1, size=(size[1], size[0], 1), dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(frame)
            frame.pts = number
            packets += stream.encode(frame)
        packets += stream.encode()
        for second in range(seconds):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe, copy.duration = (
                    stream,
                    packet.time_base,
                    packet.is_keyframe,
                    1,
                )
                copy.pts, copy.dts = packet.pts + 30 * second, packet.dts + 30 * second
                file.mux(copy)
    return data.getvalue()


def wide_profile():
    """sRGB with its red and blue swapped, so that every pixel has to be converted."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


HD, X264 = (1920, 1080), {"preset": "veryfast"}
MAKERS = {
    "paeth-8.png": partial(paeth_png, 8),
    "paeth-16.png": partial(paeth_png, 16),
    "chunks.png": tiny_chunks,
    "progressive.jpg": partial(scanned_jpeg, 18),
    "scans.jpg": partial(scanned_jpeg, 100),
    "alpha.webp": partial(flat, "WEBP", "RGBA", method=0),
    "one-strip.tiff": partial(flat, "TIFF", "RGBA", compression="tiff_adobe_deflate", strip_size=2**31 - 1),
    "alpha.avif": partial(flat, "AVIF", "RGBA", speed=10, subsampling="4:4:4"),
    "large.heic": partial(flat, "HEIF", "RGB", chroma=444, enc_params={"preset": "ultrafast"}),
    "page.png": lambda: saved(lettered((1400, 11_000), 0, 180), "PNG", compress_level=1),
    "pages.gif": partial(animation, "GIF", 1024, 16),
    "small.gif": partial(animation, "GIF", 96),
    "profile.png": lambda: animation("PNG", 1024, 4, icc_profile=wide_profile(), compress_level=1),
    "frames.webp": partial(animation, "WEBP", 1024, 4, method=0),
    "minute.mp4": partial(video, "mp4", "libx264", HD, 60, grain=7, b="6M", **X264),
    "intra.mp4": partial(video, "mp4", "libx264", HD, 30, g="1", crf="30", **X264),
    "deep-4k.mp4": partial(video, "mp4", "libx264", (3840, 2160), 5, "yuv444p10le", preset="ultrafast", refs="16"),
    "hevc.mp4": partial(video, "mp4", "libx265", HD, 60, preset="ultrafast", **{"x265-params": "log-level=none"}),
    "vp9.webm": partial(video, "webm", "libvpx-vp9", HD, 60, grain=7, b="4M", deadline="realtime", **{"cpu-used": "8"}),
    "tiny.mp4": partial(video, "mp4", "libx264", (64, 64), 299, **X264),
}


def write(path):
    path.write_bytes(MAKERS[path.name]())


def score(bundle, memes, path, caption):
    """Return the CPU time, the peak memory in GB and the outcome or, with no path, the mean time of `memes`."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    classifier = Classifier(bundle, threads=1)
    classifier.predict(memes[0])
    started = time.process_time()
    if path is None:
        for meme in memes:
            classifier.predict(meme)
        return (time.process_time() - started) / len(memes)
    try:
        outcome = f"scored, {classifier.predict(path, caption).skipped_scenes or 0} scenes skipped"
    except InputError as error:
        outcome = error.code
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, outcome


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@click.command()
@click.argument("bundle")
@click.argument("memes", type=Path)
@click.argument("folder", type=Path)
@click.option("--only", multiple=True, help="A file's name. By default, all are scored.")
@click.option("--captioned", is_flag=True)
def main(bundle, memes, folder, only, captioned):
    folder.mkdir(parents=True, exist_ok=True)
    memes = sorted(memes.rglob("*.png"))[:16]
    print(f"An ordinary upload takes {1000 * (ordinary := apart(score, bundle, memes, None, None)):.0f} ms.")
    for name in only or dict.fromkeys([*MAKERS, *(path.name for path in folder.iterdir())]):
        if not (path := folder / name).exists():
            apart(write, path)
        seconds, peak, outcome = apart(score, bundle, memes, path, "" if captioned else None)
        size = path.stat().st_size / 1e6
        print(f"{name:16} {size:5.1f} MB {seconds / ordinary:5.1f} uploads {peak:5.2f} GB  {outcome}", flush=True)


if __name__ == "__main__":
    main()
