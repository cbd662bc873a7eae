"""The bundle format: a movable folder of ONNX graphs, described by `bundle.json`."""

import hashlib
import os
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from tokenizers import Tokenizer

from hcedge.backends.probes import ProbeErrors
from hcedge.bundle.documents import read_document
from hcedge.bundle.external_data import weight_locations
from hcedge.bundle.parity import Parity
from hcedge.bundle.settings import Output, Preprocessing
from hcedge.errors import BundleError

FORMAT_VERSION = 1
INDEX = "bundle.json"

Target = Literal["cpu", "nvidia"]
Precision = Literal["fp32", "fp16", "int8"]
CheckedOn = Literal["memes", "training memes", "generated probes"]

# Plain relative names only: no drive, no root and no "..".
_Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class File(msgspec.Struct, frozen=True):
    path: _Name
    size: int
    sha256: str

    @classmethod
    def describe(cls, folder: Path, path: Path) -> "File":
        return cls(path.relative_to(folder).as_posix(), path.stat().st_size, _sha256(path))

    def verify(self, folder: Path) -> Path:
        path = folder / self.path
        if not path.is_file():
            raise BundleError(f"{path} is missing: copy the whole bundle again")
        if not path.resolve().is_relative_to(folder.resolve()):
            raise BundleError(f"{path} is a link out of the bundle: copy the bundle with its links resolved (cp -rL)")
        if path.stat().st_size != self.size or _sha256(path) != self.sha256:
            raise BundleError(f"{path} is damaged (its checksum differs from {INDEX}): copy the bundle again")
        return path


class Graph(msgspec.Struct, frozen=True):
    """An ONNX file and the file beside it that holds its weights."""

    onnx: File
    weights: File

    def confined(self, folder: Path) -> Path:
        """The graph's path, once it is sure that loading it reads no file but its own weights."""
        path = folder / self.onnx.path
        try:
            named = {path.parent / name.decode() for name in weight_locations(path.read_bytes())}
        except (ValueError, RecursionError) as error:
            raise BundleError(f"{path} is damaged: {error}") from error
        if strays := named - {folder / self.weights.path}:
            raise BundleError(f"{path} would read {strays.pop()}, which is not its weights file")
        return path


class Variant(msgspec.Struct, frozen=True):
    """One target at one precision, which has passed the gate."""

    target: Target
    precision: Precision
    image: Graph
    text: Graph
    head: Graph
    parity: Parity
    checked_on: CheckedOn
    probe_limits: ProbeErrors
    """How far from the bundle's probes a GPU may land."""
    memory_megabytes: int
    """An estimate for weights and activations at a batch of 8, without the engine's own libraries."""
    float_layers: tuple[str, ...] = ()
    """Layers that were returned to float so that INT8 passes."""
    fp32_layers: tuple[str, ...] = ()
    """Parts of an FP16 graph that stay in FP32 because they could overflow."""
    reduced_decoding: bool = False
    """Whether large JPEGs are decoded at a reduced size, as they were for the gate."""
    kept_tokens: dict[int, int] = {}
    """By block of the image tower, how many tokens are left after merging."""

    @property
    def name(self) -> str:
        return f"{self.target}-{self.precision}"

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"image": self.image, "text": self.text, "head": self.head}

    @property
    def files(self) -> list[File]:
        return [file for graph in self.graphs.values() for file in (graph.onnx, graph.weights)]

    @property
    def megabytes(self) -> float:
        return sum(file.size for file in self.files) / 1e6

    def verify(self, folder: Path) -> dict[str, Path]:
        """Check every file, and give each graph's path."""
        _verify_all(self.files, folder)
        return {name: graph.confined(folder) for name, graph in self.graphs.items()}


class Origin(msgspec.Struct, frozen=True):
    """The model that a bundle was made from."""

    backbone: str
    fusion: str
    fingerprint: str
    towers_fingerprint: str
    image_width: int
    text_width: int
    notes: tuple[str, ...] = ()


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

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Bundle":
        if is_model(Path(folder)):
            raise BundleError(f"{folder} is not a bundle folder. If it is a model, make one with `hcedge export`")
        return read_document(Path(folder) / INDEX, cls, FORMAT_VERSION, BundleError)

    def verify(self, folder: Path) -> None:
        _verify_all(
            {self.tokenizer, self.probes, *(file for variant in self.variants for file in variant.files)}, folder
        )

    def load_tokenizer(self, folder: Path) -> Tokenizer:
        return Tokenizer.from_file(str(self.tokenizer.verify(folder)))


def is_model(path: Path) -> bool:
    """Whether `path` looks like a model folder or a checkpoint, which only the export side can run."""
    if not path.is_file():
        return (path / "model.json").is_file() and not (path / INDEX).is_file()
    return path.suffix in (".ckpt", ".pt", ".pth") or zipfile.is_zipfile(path)


def _verify_all(files: Iterable[File], folder: Path) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: file.verify(folder), files))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
