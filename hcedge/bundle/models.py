"""What the runtime can tell of a model folder without PyTorch."""

from pathlib import Path
from typing import Any

import msgspec

from hcedge.bundle.settings import Output, Preprocessing
from hcedge.errors import BundleError


class _Backbone(msgspec.Struct):
    name: str
    tag: str | None = None


class ModelSummary(msgspec.Struct):
    """The parts of `model.json` that describe a model. The hashes of its training memes are left out."""

    format_version: int
    fingerprint: str
    backbone: _Backbone
    head: dict[str, Any]
    preprocessing: Preprocessing
    outputs: tuple[Output, ...]
    notes: tuple[str, ...]

    @classmethod
    def read(cls, folder: Path) -> "ModelSummary":
        if folder.is_file():
            raise BundleError(f"{folder} is a checkpoint, which only PyTorch can read", remedy="Export it first")
        try:
            return msgspec.json.decode((folder / "model.json").read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise BundleError(f"{folder / 'model.json'} is damaged, or too new for this hcedge: {error}") from error

    def describe(self) -> list[str]:
        return [
            f"Hate-CLIPper with {self.head.get('fusion')} fusion on {self.backbone.name}, as a model folder",
            *self.notes,
            f"Outputs and their thresholds: {', '.join(f'{each.name} {each.threshold:g}' for each in self.outputs)}",
            "To run it without PyTorch, make a bundle with `hcedge export`.",
        ]
