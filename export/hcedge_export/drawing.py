"""Harmless generated memes: the demo's samples, and probes for a model that comes with no data."""

import json
import random
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from hcedge.arrays import Array
from hcedge.backends import Backend
from hcedge.backends.batching import stack_rows
from hcedge.inference.towers import encode, score_pairs, text_rows
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Meme

COLOURS = {"red": (220, 40, 40), "green": (40, 170, 70), "blue": (40, 80, 220), "yellow": (245, 215, 40)}
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 64}
_PHRASES = (
    "what a lovely {} shape",
    "this one is {}",
    "look, something {}",
    "my favourite {} thing",
    "when the shape is {} and nobody notices",
    "nothing beats {} on a Monday",
)
_PROBE_CAPTIONS = (
    "",
    "!",
    "ME WAITING FOR THE KETTLE\nTHE KETTLE:",
    "Nobody:\nMy cat at 3:00 a.m.: let's move the furniture 😂😂",
    "@garden_club posted on Oct 12, 2021 · 4,096 likes · #tomatoes",
    "¿Dónde está mi café? Où est mon thé? 今日はいい天気ですね",
    "One does not simply water a single houseplant. " * 7,
    "First you find the recipe, then you read the story of the author's summer, and then dinner is late. " * 5,
)


def draw_shape(colour: str, rng: random.Random) -> Image.Image:
    width, height = rng.randint(240, 400), rng.randint(240, 400)
    image = Image.new("RGB", (width, height), (rng.randint(170, 255),) * 3)
    radius = rng.uniform(0.25, 0.4) * min(width, height)
    centre = (rng.uniform(radius, width - radius), rng.uniform(radius, height - radius))
    fill = tuple(channel + rng.randint(-10, 10) for channel in COLOURS[colour])
    corners = rng.choice(list(_CORNERS.values()))
    ImageDraw.Draw(image).regular_polygon((centre, radius), corners, rotation=rng.randint(0, 359), fill=fill)
    return image


def with_lettering(picture: Image.Image, caption: str) -> Image.Image:
    """Letter the caption on a white band above the picture."""
    size = picture.width // 14
    lines = textwrap.wrap(caption, 24)
    band = round(size * (1.3 * len(lines) + 1))
    meme = ImageOps.expand(picture, (0, band, 0, 0), "white")
    ImageDraw.Draw(meme).text((size, size // 2), "\n".join(lines), "black", font_size=size)
    return meme


def write_samples(folder: Path, name: str, count: int, *, lettered: bool = False) -> Path:
    """Write a manifest whose label is 1 when the caption names another colour than the shape has.

    Each shape comes once with a right caption and once with a wrong one, and each colour is named as often rightly as
    wrongly, so neither the shape nor the caption alone says anything about the label. The two share one image file,
    unless each is `lettered` with its caption.
    """
    rng = random.Random(name)
    colours = list(COLOURS)
    (folder / "img").mkdir(parents=True, exist_ok=True)
    lines = []
    for index in range(count // 2):
        shown, image = index % len(colours), f"img/{name}-{index}.png"
        shape = draw_shape(colours[shown], rng)
        if not lettered:
            shape.save(folder / image)
        wrong = (shown + 1 + index // len(colours) % (len(colours) - 1)) % len(colours)
        for label, named in enumerate((shown, wrong)):
            text = rng.choice(_PHRASES).format(colours[named])
            if lettered:
                with_lettering(shape, text).save(folder / (image := f"img/{name}-{2 * index + label}.png"))
            lines.append(json.dumps({"id": f"{name}-{2 * index + label}", "img": image, "text": text, "label": label}))
    manifest = folder / f"{name}.jsonl"
    manifest.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return manifest


def probe(index: int) -> tuple[Image.Image, str]:
    """Draw one probe. Probes cover flat colour, noise, blobs and lettered shapes, and empty, odd and long captions."""
    rng = random.Random(index)
    colour = rng.choice(list(COLOURS))
    phrase = rng.choice(_PHRASES).format(colour)
    image = draw_shape(colour, rng)
    noise = np.random.default_rng(index).integers(256, size=(image.height, image.width, 3), dtype=np.uint8)
    if index % 8 == 5:
        image = Image.new("RGB", image.size, rng.choice(("white", "black", colour)))
    elif index % 8 == 6:
        image = Image.fromarray(noise).filter(ImageFilter.GaussianBlur(rng.random()))
    else:
        blobs = Image.fromarray(noise[: rng.randint(2, 12), : rng.randint(2, 12)]).resize(image.size)
        image = Image.blend(image, blobs, rng.random())
        font = ImageFont.load_default(image.width // 16)
        ImageDraw.Draw(image).text((8, 8), phrase.upper(), "white", font, stroke_width=2, stroke_fill="black")
    turn = index % (len(_PROBE_CAPTIONS) + 3)
    return image, _PROBE_CAPTIONS[turn] if turn < len(_PROBE_CAPTIONS) else phrase


def write_probes(folder: Path, count: int) -> list[Meme]:
    memes = []
    for index in range(count):
        image, caption = probe(index)
        image.save(path := folder / f"probe-{index}.png")
        memes.append(Meme(path.stem, path, caption))
    return memes


def reference_probes(reference: Backend, preprocessor: Preprocessor) -> dict[str, Array]:
    """What a bundle carries for the check on the device."""
    prepared = [preprocessor.prepare(*probe(index)) for index in range(len(_PROBE_CAPTIONS))]
    pixels, windows = np.concatenate([meme.pixels for meme in prepared]), [meme.windows[0] for meme in prepared]
    image, text = encode(reference, pixels, windows)
    inputs = stack_rows(reference.signatures["text"], text_rows(windows), range(len(windows)))
    return {"pixels": pixels, **inputs, "image": image, "text": text, "scores": score_pairs(reference, image, text)}
