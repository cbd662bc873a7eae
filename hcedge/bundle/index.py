"""The contents of `bundle.json`."""

import os
import zipfile
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from tokenizers import Tokenizer

from hcedge.bundle import format1
from hcedge.bundle.baseline import Baseline
from hcedge.bundle.documents import read_document
from hcedge.bundle.files import INDEX, File, verify_all
from hcedge.bundle.graphs import Graph, GraphFile
from hcedge.bundle.ocr import OcrSettings
from hcedge.bundle.parity import Parity
from hcedge.bundle.settings import Output, Preprocessing
from hcedge.errors import BundleError

FORMAT_VERSION = 3

Target = Literal["cpu", "nvidia"]
Precision = Literal["fp32", "fp16", "int8"]
CheckedOn = Literal["memes", "training memes", "generated probes"]


class Variant(msgspec.Struct, frozen=True):
    """The model for one target at one precision, as a set of named graphs that has passed the gate."""

    target: Target
    precision: Precision
    graphs: dict[str, Graph]
    parity: Parity
    checked_on: CheckedOn
    memory_megabytes: int
    """An estimate of the memory for weights and activations at a batch of 8, without the engine's own libraries."""
    float_layers: tuple[str, ...] = ()
    """Layers that were returned to float so that INT8 passes."""
    fp32_layers: tuple[str, ...] = ()
    """Parts of an FP16 graph that stay in FP32 because they could overflow."""
    reduced_decoding: bool = False
    """Whether large JPEGs are decoded at a reduced size, as they were for the gate."""
    fast_resize: bool = False
    """Whether frames are resized with SIMD instructions instead of Pillow, as they were for the gate."""
    ocr_precision: Precision | None = None
    """The precision of the OCR graphs. It is FP32 if the variant's own precision did not pass the gate."""
    ocr_parity: Parity | None = None
    """The gate's findings on memes with no caption. It is None if the gate's memes had too little text."""
    kept_tokens: dict[int, int] = {}
    """For each block of the image tower that merges tokens, how many are left after it."""
    openvino_parity: Parity | None = None
    """The gate's findings on OpenVINO. With them, every graph has a form for that engine."""
    openvino_ocr_parity: Parity | None = None

    @property
    def name(self) -> str:
        return f"{self.target}-{self.precision}"

    @property
    def files(self) -> list[File]:
        return [file for graph in self.graphs.values() for file in graph.files]

    @property
    def megabytes(self) -> float:
        return sum(file.size for file in self.files) / 1e6

    def verify(self, folder: Path) -> dict[str, GraphFile]:
        """Check every file, and return the graphs by name."""
        verify_all(self.files, folder)
        return {name: graph.open(folder) for name, graph in self.graphs.items()}


class Origin(msgspec.Struct, frozen=True):
    """The model that a bundle was made from."""

    backbone: str
    fusion: str
    fingerprint: str
    towers_fingerprint: str
    image_width: int
    text_width: int
    notes: tuple[str, ...] = ()
    trained_on: str = ""
    """The short hashes of the training images, between spaces, by which `eval` notices them."""


class Bundle(msgspec.Struct, frozen=True):
    """The contents of `bundle.json`."""

    format_version: int
    hcedge_version: str
    model: Origin
    preprocessing: Preprocessing
    outputs: Annotated[tuple[Output, ...], msgspec.Meta(min_length=1)]
    tokenizer: File
    probes: File
    variants: Annotated[tuple[Variant, ...], msgspec.Meta(min_length=1)]
    baseline: Baseline | None = None
    """Aggregates of the gate's memes, which drift is measured from."""
    ocr: OcrSettings | None = None
    """Without these settings the bundle has no OCR graphs, and the `ocr` extra's models read missing captions."""
    ocr_files: tuple[File, ...] = ()
    """Tesseract's models, which all variants share."""
    tokenizer_overrides: File | None = None
    """`tokenizer.json` cleans and truncates a caption by itself, for ports. These sections undo that for hcedge."""
    checks: tuple[File, ...] = ()
    """Generated memes with the expected result of each step, for ports. hcedge does not need them to run."""

    @property
    def shared_files(self) -> list[File]:
        """The files that every variant needs besides its own graphs."""
        return [file for file in (self.tokenizer, self.tokenizer_overrides, self.probes, *self.ocr_files) if file]

    @property
    def files(self) -> set[File]:
        return {*self.shared_files, *self.checks, *(file for variant in self.variants for file in variant.files)}

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Bundle":
        if is_model(Path(folder)):
            raise BundleError(f"{folder} is not a bundle folder. If it is a model, make one with `hcedge export`")
        return read_document(Path(folder) / INDEX, cls, FORMAT_VERSION, BundleError, {1: format1.upgrade})

    def verify(self, folder: Path) -> None:
        verify_all(self.files, folder)

    def load_tokenizer(self, folder: Path) -> Tokenizer:
        sections: dict[str, msgspec.Raw] = {}
        for file in filter(None, (self.tokenizer, self.tokenizer_overrides)):
            sections |= msgspec.json.decode(file.read(folder), type=dict[str, msgspec.Raw])
        return Tokenizer.from_buffer(msgspec.json.encode(sections))


def is_model(path: Path) -> bool:
    """Tell whether `path` looks like a model folder or a checkpoint, which only the export side can run."""
    if not path.is_file():
        return (path / "model.json").is_file() and not (path / INDEX).is_file()
    return path.suffix in (".ckpt", ".pt", ".pth") or zipfile.is_zipfile(path)


def describe_ocr(bundle: Bundle) -> str:
    """Say in one sentence what reads a missing caption."""
    if bundle.ocr is None:
        return "The bundle has no OCR graphs, so reading a missing caption needs the ocr extra."
    scripts = "".join(f", {script.name} ({script.engine})" for script in bundle.ocr.scripts)
    return f"The bundle reads missing captions itself, with these recognisers: PP-OCRv6{scripts}."
