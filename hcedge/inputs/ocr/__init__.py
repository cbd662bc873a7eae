"""Reading a missing caption from the image, with RapidOCR."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hcedge.arrays import Floats
from hcedge.errors import InputError, MissingExtraError, needs_extra
from hcedge.host.machine import usable_cores

# Raise this whenever a change here alters any caption: cached captions are keyed by it.
_VERSION = 1
_SMALLEST_AREA, _LARGEST_AREA = 400**2, 1000**2
_SHORTEST_SIDE, _LONGEST_SIDE = 32, 4000


def reader_version() -> str:
    _rapidocr()
    return f"{_VERSION}, RapidOCR {version('rapidocr')}"


def read_caption(frames: Iterable[Image.Image], threads: int | None) -> str:
    """The frames' text in reading order, or "" if they have none. A line that stays on screen is taken once."""
    engine = _engine(os.getpid(), threads or usable_cores())
    lines: list[str] = []
    for frame in frames:
        page = _sized(frame)
        try:
            found = engine(page)
        except Exception as error:  # RapidOCR, OpenCV and ONNX Runtime each have their own
            raise InputError(f"OCR failed: {error}") from error
        if texts := getattr(found, "txts", None):
            earlier = set(lines)
            lines += [texts[index] for index in reading_order(found.boxes) if texts[index] not in earlier]
    return "\n".join(lines)


def reading_order(corners: Floats) -> list[int]:
    """Order boxes [count, 4 corners, (x, y)] by cutting at the widest gap, again and again (XY-cut).

    So the text of one panel stays together, and is not interleaved with that of the panel beside it.
    """
    low, high = corners.min(axis=1).astype(float), corners.max(axis=1).astype(float)
    margin = (high[:, 1:] - low[:, 1:]) / 4  # the detector pads its boxes, so neighbouring lines overlap
    low, high = low + margin * [-0.5, 1], high - margin * [-0.5, 1]  # and a space between words is no gutter
    ordered: list[int] = []
    waiting = [np.arange(len(corners))]
    while waiting:
        group = waiting.pop()
        cuts = [_widest_gap(group, low[:, axis], high[:, axis]) for axis in (1, 0)] if len(group) > 1 else []
        gap, parts = max(cuts, key=lambda cut: cut[0], default=(0.0, []))
        if gap > 0:
            waiting += reversed(parts)
        else:
            ordered += group[low[group, 0].argsort(kind="stable")].tolist()
    return ordered


def _widest_gap(group: Any, low: Floats, high: Floats) -> tuple[float, Sequence[Any]]:
    group = group[low[group].argsort(kind="stable")]
    gaps = low[group][1:] - np.maximum.accumulate(high[group])[:-1]
    return float(gaps.max()), np.split(group, [gaps.argmax() + 1])


def _sized(frame: Image.Image) -> Image.Image:
    """Large enough for small print, and bounded in cost whatever the frame's shape."""
    area = frame.width * frame.height
    scale = min(math.sqrt(min(max(area, _SMALLEST_AREA), _LARGEST_AREA) / area), _LONGEST_SIDE / max(frame.size))
    page = frame.resize((math.ceil(frame.width * scale), math.ceil(frame.height * scale)))
    return ImageOps.expand(page, (0, 0, max(_SHORTEST_SIDE - page.width, 0), max(_SHORTEST_SIDE - page.height, 0)))


def _rapidocr() -> Any:
    try:
        with needs_extra("ocr,cpu", "reading it from the image"):
            import onnxruntime  # noqa: F401
            import rapidocr
    except MissingExtraError as error:
        raise InputError(f'the meme has no caption. Give its text, or "" if it has none: {error}') from error
    return rapidocr


@cache  # for each process, because sessions do not survive a fork
def _engine(process: int, threads: int) -> Any:
    rapidocr = _rapidocr()
    from hcedge.host.forks import abandon_on_fork

    models = Path(rapidocr.__file__).with_name("models")
    engine = rapidocr.RapidOCR(
        params={
            "Global.log_level": "error",
            "Global.use_cls": False,  # memes are upright, and this step turns some sound lines over
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "Det.limit_type": "max",
            "Det.limit_side_len": _LONGEST_SIDE,
            "Rec.rec_batch_num": 1,  # a batch pads every line to the longest
            # With the wheel's own files named, RapidOCR never downloads.
            "Det.model_path": str(next(models.glob("*_det_*.onnx"))),
            "Rec.model_path": str(next(models.glob("*_rec_*.onnx"))),
            "EngineConfig.onnxruntime.intra_op_num_threads": threads,
        }
    )
    abandon_on_fork(engine)
    return engine
