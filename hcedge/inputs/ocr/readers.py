"""The two caption readers: one runs a bundle's graphs, and the other the published models in full precision."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from hcedge.arrays import Floats, Pixels
from hcedge.backends import Backend
from hcedge.backends.batching import run_rows
from hcedge.bundle.ocr import DETECTOR, RECOGNISER, OcrSettings, Script
from hcedge.errors import InputError, MissingExtraError
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr.lines import Recogniser
from hcedge.inputs.ocr.networks import INPUT, LINE_HEIGHT, OUTPUT, SCRIPT_LINE_HEIGHT, RunGraph, in_steps
from hcedge.inputs.ocr.reading import read_frames
from hcedge.inputs.ocr.recognition import PpOcrRecogniser
from hcedge.inputs.ocr.stock import ScriptModel, StockNetworks
from hcedge.inputs.ocr.tesseract import TesseractRecogniser, check_program

# Raise this whenever a change in this package alters any caption: cached captions and a model's identity hold it.
OCR_VERSION = 4


@dataclass(frozen=True)
class CaptionReader:
    run: RunGraph
    scripts: tuple[Script, ...]
    tesseract_model: Callable[[Script], bytes]

    def read(self, frames: Iterable[Frame], limits: Limits) -> str:
        """Return the text of these frames in reading order, or "" if they have none.

        Raises:
            UnreadTextError: Most of the lettering cannot be read, or there is more than `limits` allows.
            InputError: OCR is not installed.
        """
        further: list[Recogniser] = [
            PpOcrRecogniser(self.run, script.graph, SCRIPT_LINE_HEIGHT)
            if script.engine == "pp-ocr"
            else TesseractRecogniser(partial(self.tesseract_model, script))
            for script in self.scripts
        ]
        try:
            return read_frames(frames, limits, self.run, [PpOcrRecogniser(self.run, RECOGNISER, LINE_HEIGHT), *further])
        except MissingExtraError as error:
            remedy = f'Give its text, or "" if it has none: {error}'
            raise InputError("the meme has no caption", code="no_caption", remedy=remedy) from error


def check_programs(settings: OcrSettings) -> None:
    """Raise `InferenceError` if a bundle's scripts need Tesseract, and this machine lacks it."""
    if any(script.engine == "tesseract" for script in settings.scripts):
        check_program()


def bundled_reader(backend: Backend, settings: OcrSettings, read_file: Callable[[str], bytes]) -> CaptionReader:
    """Read with the OCR graphs that `backend` holds. `read_file` gives the content of a file of the bundle."""
    return CaptionReader(partial(_run_on, backend), settings.scripts, lambda script: read_file(script.file))


def full_precision_reader(threads: int | None, scripts: Sequence[ScriptModel] = ()) -> CaptionReader:
    """Read with the `ocr` extra's models on the CPU, as training, the reference and a bundle without OCR graphs do."""
    paths = {model.script: model.path for model in scripts}
    return CaptionReader(
        StockNetworks(threads, tuple(scripts)), tuple(paths), lambda script: paths[script].read_bytes()
    )


def reader_version(scripts: Sequence[ScriptModel] = ()) -> str:
    """Return a key that changes whenever the full-precision reader with these scripts could read differently."""
    return ", ".join([str(OCR_VERSION), *(hashlib.sha256(model.path.read_bytes()).hexdigest() for model in scripts)])


def _run_on(backend: Backend, graph: str, images: Sequence[Pixels]) -> list[Floats]:
    rows = images if graph == DETECTOR else [in_steps(image) for image in images]
    outputs = run_rows(backend, graph, {INPUT: rows})[OUTPUT]
    if graph == DETECTOR:
        return [output[: row.shape[0], : row.shape[1]] for row, output in zip(rows, outputs, strict=True)]
    return [output[: row.shape[1]] for row, output in zip(rows, outputs, strict=True)]
