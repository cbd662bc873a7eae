"""Generated memes with the reference's result of each step, by which a port to another language checks itself.

The files are JSON and raw bytes, which any language reads. docs/porting.md describes them.
"""

from pathlib import Path

import msgspec
import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont

from hcedge.backends import Backend
from hcedge.bundle.documents import write_document
from hcedge.bundle.settings import main_outputs
from hcedge.inference.towers import encode, score_pairs
from hcedge_export.model.reference import Model

_SIDEWAYS = 6  # As EXIF says it: the stored pixels must be turned a quarter clockwise.

# Each file's name says what it asks of the decoder, and each caption asks something else of the tokenizer.
_CAPTIONS = {
    "photo.jpg": "WHEN THE KETTLE\u2019S ON\nand it's 3:00 a.m. &amp; you  can't find a CUP!",
    "sideways.jpg": "¿Dónde está mi café? 今天天气很好\uff0c喝茶吧\uff01 😂",
    "transparent.png": " ".join(f"Step {step}: water plant number {step * step}, then rest." for step in range(1, 14)),
    "small-palette.png": "",
}


class _Window(msgspec.Struct):
    token_ids: list[int]
    text_features: list[float]
    scores: list[float]


class _Case(msgspec.Struct):
    image: str
    caption: str
    score: float
    pixels: str
    """The name of a file that holds uint8 [size, size, 3]."""
    image_features: list[float]
    windows: list[_Window]


class _Checks(msgspec.Struct):
    cases: list[_Case]


def write_checks(folder: Path, model: Model, reference: Backend) -> list[Path]:
    """Fill a new folder, and return its files."""
    folder.mkdir()
    preprocessor, cases = model.adjusted(find_views=False).preprocessor(), []
    for path in _write_images(folder):
        meme = preprocessor.prepare(path, caption := _CAPTIONS[path.name])
        (pixels := path.with_suffix(".rgb")).write_bytes(meme.pixels.tobytes())
        image, text = encode(reference, meme.pixels, meme.windows)
        scores = score_pairs(reference, np.repeat(image, len(text), axis=0), text)
        score = float(scores[:, : len(main_outputs(model.outputs))].max())
        windows = list(map(_Window, meme.windows, text.tolist(), scores.tolist()))
        cases.append(_Case(path.name, caption, score, pixels.name, image[0].tolist(), windows))
    write_document(folder / "checks.json", _Checks(cases))
    return sorted(folder.iterdir())


def _write_images(folder: Path) -> list[Path]:
    photo, sideways, transparent, small = paths = [folder / name for name in _CAPTIONS]
    _draw(0, 640, 480).save(photo, quality=85)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _SIDEWAYS
    _draw(1, 400, 560).transpose(Image.Transpose.ROTATE_90).save(sideways, exif=exif, quality=85, progressive=True)
    holed = _draw(2, 300, 260).convert("RGBA")
    ImageDraw.Draw(holed).ellipse((70, 60, 230, 200), (255, 0, 255, 0), (0, 255, 255, 128), width=20)
    holed.save(transparent)
    _draw(3, 150, 120).quantize(64).save(small)
    return paths


def _draw(seed: int, width: int, height: int) -> Image.Image:
    """Draw blobs from edge to edge, so that there is no margin to trim and no picture inside to find.

    The lettering's sharp edges tell one resize filter from another.
    """
    blobs = np.random.default_rng(seed).integers(256, size=(height // 20, width // 20, 3), dtype=np.uint8)
    image = Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)
    font = ImageFont.load_default(width // 9)
    middle, words = (width / 2, height / 2), "ONE MORE\nCUP OF TEA"
    ImageDraw.Draw(image).text(middle, words, "white", font, "mm", align="center", stroke_width=2, stroke_fill="black")
    return image
