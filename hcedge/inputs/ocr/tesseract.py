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

import cv2
import numpy as np
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.errors import InferenceError
from hcedge.inputs.ocr.boxes import Box
from hcedge.inputs.ocr.lines import Line
from hcedge.inputs.ocr.page import Page

_HEIGHTS = (48, 64)  # Tesseract makes different mistakes at different sizes, and is less sure when it does.
_BORDER = 12
_VOWEL_ROOM = 0.08  # heights more above and below, for the marks of scripts such as Devanagari
_INK_RANGE = 110  # levels from the lightest or the darkest colour, over which ink fades into paper
_TIMEOUT_SECONDS = 120
# Tesseract's modes for one line. The first fits a baseline, which is usually better but often fails on Arabic.
_FITTED, _RAW = "7", "13"
_SURE_CONFIDENCE = 0.75
_MID_GREY, _FAINTEST_INK = 128, 200
_DIRECTION_MARKS = dict.fromkeys(map(ord, "\u200e\u200f"))


def _program() -> str:
    if program := shutil.which("tesseract"):
        return program
    raise InferenceError("this OCR script needs the program `tesseract`: run `apt install tesseract-ocr`")


@dataclass(frozen=True)
class TesseractRecogniser:
    model: Callable[[], bytes]
    """Gives the content of a .traineddata file. Tesseract gets a private copy, so what was verified is what runs."""

    def check(self) -> None:
        """Fail now if Tesseract is missing or cannot load the model."""
        self._words([np.full(_HEIGHTS, 255, np.uint8)], _FITTED)

    def __call__(self, page: Page, boxes: Sequence[Box]) -> list[Line]:
        """Tesseract expects dark ink on plain paper. Each line is prepared in several ways, and the best is kept."""
        lines = [Line(box, "", 0.0) for box in boxes]
        versions = [[image for height in _HEIGHTS for image in _ink_on_paper(page, box, height)] for box in boxes]
        self._improve(lines, [(index, image) for index, images in enumerate(versions) for image in images], _FITTED)
        unsure = [index for index, line in enumerate(lines) if line.confidence < _SURE_CONFIDENCE]
        self._improve(lines, [(index, _cropped(image)) for index in unsure for image in versions[index]], _RAW)
        return lines

    def _improve(self, lines: list[Line], versions: Sequence[tuple[int, Pixels]], mode: str) -> None:
        """Replace each line by the reading of one of its versions, if that is better."""
        words = self._words([image for _, image in versions], mode) if versions else {}
        for number, found in words.items():
            index, _ = versions[number]
            confidence = np.average([score for _, score in found], weights=[len(word) for word, _ in found])
            line = Line(lines[index].box, " ".join(word for word, _ in found), float(confidence))
            lines[index] = max(lines[index], line, key=lambda line: line.merit)

    def _words(self, images: Sequence[Pixels], mode: str) -> dict[int, list[tuple[str, float]]]:
        """For each image that has any, its words in logical order with their confidence. One process reads them all."""
        first, *rest = map(Image.fromarray, images)
        first.save(pages := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
        with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
            Path(folder, "script.traineddata").write_bytes(self.model())
            options = ["--tessdata-dir", folder, "-l", "script", "--psm", mode]
            options += ["-c", "tessedit_create_tsv=1", "-c", "tessedit_do_invert=0"]
            try:
                table = subprocess.run(
                    [_program(), "stdin", "stdout", *options],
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


def _ink_on_paper(page: Page, box: Box, height: int) -> list[Pixels]:
    """The line with only its lightest pixels as ink, with only its darkest, and in plain grey."""
    box = box.grown(0, box.height * _VOWEL_ROOM)
    pixels = page.cut(box, max(round(box.length * height), 1), height)
    grey = cv2.normalize(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), None, 0, 255, cv2.NORM_MINMAX)
    if np.median(grey[[0, -1]]) < grey.mean():
        grey = 255 - grey
    versions = [_extreme_ink(255 - pixels.min(axis=2)), _extreme_ink(pixels.max(axis=2)), grey]
    return [np.pad(version, _BORDER, constant_values=np.median(version[[0, -1]])) for version in versions]


def _extreme_ink(distance: Pixels) -> Pixels:
    """Keep the pixels that are nearest to white or to black, except patches that reach the edge of the box.

    Those are the picture behind outlined lettering, or a neighbouring line.
    """
    paper = ((distance - np.percentile(distance, 2)) * 255 / _INK_RANGE).clip(0, 255).astype(np.uint8)
    _, patches = cv2.connectedComponents((paper < _FAINTEST_INK).view(np.uint8), connectivity=4)
    paper[np.isin(patches, np.concatenate([patches[0], patches[-1], patches[:, 0], patches[:, -1]]))] = 255
    return np.asarray(paper)


def _cropped(image: Pixels) -> Pixels:
    """Cut the paper down to a narrow margin around the ink, as in the lines that Tesseract was trained on."""
    left, top, width, height = cv2.boundingRect((image < _MID_GREY).view(np.uint8))
    margin = min(height // 8, _BORDER)
    return image[max(top - margin, 0) : top + height + margin + 1, max(left - margin, 0) : left + width + margin + 1]
