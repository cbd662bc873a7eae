"""Reading lines with a Tesseract model, for scripts that PP-OCR lacks."""

import csv
import io
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from hcedge.arrays import Pixels
from hcedge.errors import InferenceError
from hcedge.inputs.ocr.lines import Line
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.patches import patches
from hcedge.inputs.ocr.quads import Quad

_HEIGHTS = (48, 64)  # Tesseract makes different mistakes at different sizes, and is less sure when it does.
_BORDER = 12
_VOWEL_ROOM = 0.08  # heights more above and below, for the marks of scripts such as Devanagari
_INK_RANGE = 110  # levels from the lightest or the darkest colour, over which ink fades into paper
_TIMEOUT_SECONDS = 120
_STEPS_TO_START, _COLUMNS_A_STEP = 250, 12  # what Tesseract costs, in the units of the budget
# Tesseract's modes for one line. The first fits a baseline, which is usually better but often fails on Arabic.
_FITTED, _RAW = "7", "13"
_SURE_CONFIDENCE = 0.75
_MID_GREY, _FAINTEST_INK = 128, 200
_DIRECTION_MARKS = dict.fromkeys(map(ord, "\u200e\u200f"))


def check_program() -> None:
    if not shutil.which("tesseract"):
        raise InferenceError("OCR needs the program `tesseract`", remedy="Run `apt install tesseract-ocr`")


@dataclass(frozen=True)
class TesseractRecogniser:
    model: Callable[[], bytes]
    """Gives the content of a .traineddata file. Tesseract gets a private copy, so what was verified is what runs."""

    def check(self) -> None:
        """Fail now if Tesseract is missing or cannot load the model."""
        self._words([np.full(_HEIGHTS, 255, np.uint8)], _FITTED)

    def __call__(self, page: Page, boxes: Sequence[Quad]) -> list[Line]:
        """Tesseract expects dark ink on plain paper. Each line is prepared in several ways, and the best is kept."""
        lines = [Line(box, "", 0.0) for box in boxes]
        versions = [[image for height in _HEIGHTS for image in _ink_on_paper(page, box, height)] for box in boxes]
        self._improve(
            page, lines, [(index, image) for index, images in enumerate(versions) for image in images], _FITTED
        )
        unsure = [index for index, line in enumerate(lines) if line.confidence < _SURE_CONFIDENCE]
        self._improve(page, lines, [(index, _cropped(image)) for index in unsure for image in versions[index]], _RAW)
        return lines

    def _improve(self, page: Page, lines: list[Line], versions: Sequence[tuple[int, Pixels]], mode: str) -> None:
        """Replace each line by the reading of one of its versions, if that is better."""
        if not versions:
            return
        page.budget.spend([_STEPS_TO_START + sum(image.shape[1] for _, image in versions) / _COLUMNS_A_STEP])
        words = self._words([image for _, image in versions], mode)
        for number, found in words.items():
            index, _ = versions[number]
            confidence = np.average([score for _, score in found], weights=[len(word) for word, _ in found])
            line = Line(lines[index].box, " ".join(word for word, _ in found), float(confidence))
            lines[index] = max(lines[index], line, key=lambda line: line.merit)

    def _words(self, images: Sequence[Pixels], mode: str) -> dict[int, list[tuple[str, float]]]:
        """For each image that has any, its words in logical order with their confidence. One process reads them all."""
        check_program()
        first, *rest = map(Image.fromarray, images)
        first.save(pages := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
        with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
            Path(folder, "script.traineddata").write_bytes(self.model())
            options = ["--tessdata-dir", folder, "-l", "script", "--psm", mode]
            options += ["-c", "tessedit_create_tsv=1", "-c", "tessedit_do_invert=0"]
            try:
                table = subprocess.run(
                    ["tesseract", "stdin", "stdout", *options],
                    input=pages.getvalue(),
                    capture_output=True,
                    check=True,
                    timeout=_TIMEOUT_SECONDS,
                    env=os.environ | {"OMP_THREAD_LIMIT": "1"},
                ).stdout.decode()
            except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                raise InferenceError(f"Tesseract failed: {(error.stderr or b'').decode(errors='replace')}") from error
        words = defaultdict(list)
        for row in csv.DictReader(io.StringIO(table), delimiter="\t", quoting=csv.QUOTE_NONE):
            if word := row["text"].translate(_DIRECTION_MARKS).strip():
                words[int(row["page_num"]) - 1].append((word, float(row["conf"]) / 100))
        return words


def _ink_on_paper(page: Page, box: Quad, height: int) -> list[Pixels]:
    """The line with only its lightest pixels as ink, with only its darkest, and in plain grey."""
    box = box.grown(0, box.height * _VOWEL_ROOM)
    pixels = page.cut(box, max(round(box.length * height), 1), height)
    grey = np.asarray(ImageOps.autocontrast(Image.fromarray(pixels[..., ::-1]).convert("L")))
    if np.median(grey[[0, -1]]) < grey.mean():
        grey = 255 - grey
    versions = [_extreme_ink(255 - pixels.min(axis=2)), _extreme_ink(pixels.max(axis=2)), grey]
    return [np.pad(version, _BORDER, constant_values=np.median(version[[0, -1]])) for version in versions]


def _extreme_ink(distance: Pixels) -> Pixels:
    """Keep the pixels that are nearest to white or to black, except patches that reach the edge of the box.

    Those are the picture behind outlined lettering, or a neighbouring line.
    """
    paper = ((distance - np.percentile(distance, 2)) * 255 / _INK_RANGE).clip(0, 255).astype(np.uint8)
    x, y = patches(np.pad(paper < _FAINTEST_INK, 1, constant_values=True))[0].T  # The first one holds the border.
    paper[(y - 1).clip(0, len(paper) - 1), (x - 1).clip(0, paper.shape[1] - 1)] = 255
    return np.asarray(paper)


def _cropped(image: Pixels) -> Pixels:
    """Cut the paper down to a narrow margin around the ink, as in the lines that Tesseract was trained on."""
    left, top, right, bottom = Image.fromarray(image < _MID_GREY).getbbox() or (0, 0, 1, 1)
    margin = min((bottom - top) // 8, _BORDER)
    return image[max(top - margin, 0) : bottom + margin + 1, max(left - margin, 0) : right + margin + 1]
