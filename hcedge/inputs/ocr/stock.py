"""Running PP-OCR's model files as they are published, in FP32. This is the reference for a bundle's OCR graphs."""

import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.arrays import Floats, Pixels
from hcedge.bundle.ocr import DETECTOR, RECOGNISER, Script
from hcedge.errors import needs_extra
from hcedge.host.forks import PerProcess

PIXEL_MIDDLE = 127.5

_FILES = {DETECTOR: "PP-OCRv6_det_small.onnx", RECOGNISER: "PP-OCRv6_rec_small.onnx"}
_DEAD = 1e-15
_OPENING = threading.Lock()
_OPENERS = PerProcess(lambda: cache(_open))


@dataclass(frozen=True)
class ScriptModel:
    """A further recogniser's file on this machine."""

    script: Script
    path: Path
    alphabet: tuple[str, ...] = field(default=(), repr=False)
    """A PP-OCR recogniser's characters, in the order of its classes."""


def stock_path(graph: str) -> Path:
    """The detector's or the recogniser's file in RapidOCR's wheel. None of RapidOCR's code is run."""
    with needs_extra("ocr,cpu", "reading text from an image"):
        spec = find_spec("rapidocr")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(name="rapidocr")
    return Path(spec.origin).with_name("models") / _FILES[graph]


def normalised(pixels: Pixels) -> Floats:
    """From [rows, height, width, 3] to the [rows, 3, height, width] between -1 and 1 that the files take."""
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / np.float32(PIXEL_MIDDLE) - 1


def listed_alphabet(metadata: Mapping[str, str]) -> list[str]:
    """The characters that RapidOCR lists in a recogniser's ONNX metadata, one on each line."""
    return metadata["character"].removesuffix("\n").split("\n") if "character" in metadata else []


def code_points(alphabet: Sequence[str]) -> Floats:
    """A code point for each class. PP-OCR puts CTC's blank before the alphabet, and the space after it."""
    return np.array([0, *(ord(entry[0]) if entry else 0 for entry in alphabet), ord(" ")], np.float32)


@dataclass(frozen=True)
class StockNetworks:
    """A `RunGraph` over the published files. Their sessions are opened on first use, and shared within a process."""

    threads: int | None
    scripts: tuple[ScriptModel, ...] = ()

    def __call__(self, graph: str, images: Sequence[Pixels]) -> list[Floats]:
        script = next((model for model in self.scripts if model.script.graph == graph), None)
        path, alphabet = (script.path, script.alphabet) if script else (stock_path(graph), ())
        with _OPENING:
            session, symbols = _OPENERS.get()(path, alphabet, self.threads)
        outputs = (session.run(None, {session.get_inputs()[0].name: normalised(image[None])})[0][0] for image in images)
        if graph == DETECTOR:
            return [output[0] for output in outputs]
        return [np.stack([symbols[output.argmax(axis=1)], output.max(axis=1)], axis=1) for output in outputs]


def load_stock(path: Path) -> Any:
    """Load a published file as an ONNX model.

    The detector has dead channels, whose weights are so tiny that a processor takes many times as long over them.
    They are set to zero.
    """
    import onnx

    model = onnx.load(path)
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            weights = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.where(abs(weights) < _DEAD, 0, weights), tensor.name))
    return model


def _open(path: Path, alphabet: tuple[str, ...], threads: int | None) -> tuple[Any, Floats]:
    with needs_extra("ocr,cpu", "reading text from an image"):
        from hcedge.backends.ort import open_session

        model = load_stock(path)
    # A recogniser's file declares lines of 48 pixels, though its layers take other heights too.
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
        (relaxed := Path(folder, path.name)).write_bytes(model.SerializeToString())
        session = open_session(relaxed, threads)
    return session, code_points(alphabet or listed_alphabet(session.get_modelmeta().custom_metadata_map))
