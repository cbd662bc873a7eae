"""The tiles and lines that the OCR graphs are calibrated and probed on."""

import random
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hcedge.arrays import Floats, Pixels
from hcedge.errors import InputError
from hcedge.inputs import images
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr import full_precision_reader
from hcedge.inputs.ocr.networks import STEP

_MEMES, _DRAWN_PAGES = 32, 4
_MOST_SAMPLES = 160
_PAGE_SIZE = 320
_PROBE_CANDIDATES, _PROBE_STEPS = 12, 16


def collect_samples(memes: Iterable[images.ImageSource], threads: int | None) -> dict[str, list[Pixels]]:
    """For each graph, what the full-precision reader gives it while it reads the memes and a few drawn pages.

    The drawn pages are there so that memes with no text, or no memes at all, still give a usable calibration.
    """
    reader, limits = full_precision_reader(threads), Limits(frames=1)
    seen: dict[str, list[Pixels]] = defaultdict(list)

    def recording(graph: str, inputs: Sequence[Pixels]) -> Sequence[Floats]:
        seen[graph] += map(np.ascontiguousarray, inputs)
        return reader.run(graph, inputs)

    for image in (*map(drawn_page, range(_DRAWN_PAGES)), *islice(memes, _MEMES)):
        with suppress(InputError):
            replace(reader, run=recording).read(images.frames(image, limits), limits)
    return {graph: random.Random(0).sample(found, min(len(found), _MOST_SAMPLES)) for graph, found in seen.items()}


def drawn_page(seed: int) -> Image.Image:
    """Random words of several sizes and colours, on a patchwork or on plain paper."""
    generator = random.Random(seed)
    patches = Image.frombytes("RGB", (6, 6), generator.randbytes(6 * 6 * 3))
    page = patches.resize((_PAGE_SIZE, _PAGE_SIZE))
    page.paste("white" if seed % 2 else "black", (0, _PAGE_SIZE // 2, _PAGE_SIZE, _PAGE_SIZE))
    draw = ImageDraw.Draw(page)
    for top, size in ((10, 40), (90, 26), (180, 30), (260, 16)):
        text = " ".join(_random_words(generator, 100 // size))
        ink, outline = ("black", "white") if seed % 2 else ("white", "black")
        draw.text((8, top), text, ink, ImageFont.load_default(size), stroke_width=size // 16, stroke_fill=outline)
    return page


def _random_words(generator: random.Random, count: int) -> Iterator[str]:
    for _ in range(count):
        letters = generator.choice([string.ascii_uppercase, string.ascii_lowercase, string.digits])
        yield "".join(generator.choices(letters, k=generator.randint(3, 6)))


def probe_tile() -> Pixels:
    return np.asarray(drawn_page(0).crop((0, 0, 256, 128)).point(lambda level: max(level, 1)))


def probe_line(height: int, read: Callable[[Pixels], Floats]) -> Pixels:
    """Return the drawn line on which the recogniser's least certain step is the most certain.

    At an uncertain step, rounding alone can move a letter to the next step, and no tolerance could allow for that.
    """
    lines = []
    for word in _random_words(random.Random(0), _PROBE_CANDIDATES):
        line = Image.new("RGB", (_PROBE_STEPS * STEP, height), "white")
        ImageDraw.Draw(line).text((STEP, height // 8), word, (1, 1, 1), ImageFont.load_default(height * 2 // 3))
        lines.append(np.asarray(line))
    return max(lines, key=lambda line: read(line)[:, 1].min())
