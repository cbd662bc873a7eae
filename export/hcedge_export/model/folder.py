"""The model folder format: `model.json` and safetensors."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import safetensors.torch
import torch

from hcedge.bundle.documents import read_document, write_document
from hcedge.bundle.settings import Output, Preprocessing
from hcedge_export.errors import ModelError
from hcedge_export.model.backbone import BackboneSpec, assemble_backbone, is_published, load_backbone
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.model.reference import Model

FORMAT_VERSION = 1
INDEX = "model.json"

_HEAD = "head.safetensors"
_SPLIT = "split.json"
_TOWERS = "towers.safetensors"


class _Index(msgspec.Struct):
    format_version: int
    fingerprint: str
    backbone: BackboneSpec
    head: HeadShape
    preprocessing: Preprocessing
    outputs: tuple[Output, ...]
    notes: tuple[str, ...]
    trained_on: list[str]


def write_model(model: Model, folder: Path) -> None:
    """Published towers are named, and any others are copied in."""
    _write_weights(model.head, folder / _HEAD)
    if model.backbone.spec.tag is None:
        _write_weights(model.backbone.clip, folder / _TOWERS)
    index = _Index(
        FORMAT_VERSION,
        model.fingerprint,
        model.backbone.spec,
        model.head.shape,
        model.preprocessing,
        model.outputs,
        model.notes,
        sorted(model.trained_on),
    )
    write_document(folder / INDEX, index)


def read_model(folder: Path) -> Model:
    index = read_document(folder / INDEX, _Index, FORMAT_VERSION, ModelError)
    head = Head(index.head).eval()
    try:
        head.load_state_dict(_read_weights(folder / _HEAD))
    except RuntimeError as error:
        raise ModelError(f"{folder / _HEAD} does not fit {INDEX}: {error}") from error
    if index.backbone.tag is None:
        backbone = assemble_backbone(index.backbone, _read_weights(folder / _TOWERS))
    elif not is_published(index.backbone):
        raise ModelError(f"{folder / INDEX} names {index.backbone}, which this open_clip does not publish")
    else:
        backbone = load_backbone(index.backbone.name, index.backbone.tag)
    model = Model(backbone, head, index.preprocessing, index.outputs, index.notes, frozenset(index.trained_on))
    if model.fingerprint != index.fingerprint:
        raise ModelError(
            f"the weights of {folder} are not those it was trained with: "
            f"a file in it is damaged, or the published {index.backbone} has changed"
        )
    return model


def write_split(held_out: Mapping[str, bool], folder: Path) -> None:
    """By content hash, whether each meme was for validation."""
    (folder / _SPLIT).write_bytes(msgspec.json.encode(held_out))


def read_split(folder: Path) -> dict[str, bool]:
    try:
        return msgspec.json.decode((folder / _SPLIT).read_bytes(), type=dict[str, bool])
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError(f"{folder} has no split to keep: {error}") from error


def has_split(folder: Path) -> bool:
    return (folder / _SPLIT).is_file()


def _write_weights(module: torch.nn.Module, path: Path) -> None:
    path.write_bytes(safetensors.torch.save({name: w.cpu().contiguous() for name, w in module.state_dict().items()}))


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} is missing or damaged: {error}") from error
