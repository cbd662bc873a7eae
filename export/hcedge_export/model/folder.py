"""The model folder format: `model.json` and safetensors."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import safetensors.torch

from hcedge.bundle.documents import read_document, write_document
from hcedge.bundle.settings import Output, Preprocessing
from hcedge_export.errors import ModelError
from hcedge_export.model.backbone import BackboneSpec, read_backbone, write_backbone
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.model.reference import Model

# Format 2 added the linear path, views and OCR scripts, and format 3 the prevalence. Each field's default is what an
# older folder means.
FORMAT_VERSION = 3
INDEX = "model.json"

_HEAD = "head.safetensors"
_SPLIT = "split.json"


class _Index(msgspec.Struct):
    format_version: int
    fingerprint: str
    backbone: BackboneSpec
    head: HeadShape
    preprocessing: Preprocessing
    outputs: tuple[Output, ...]
    notes: tuple[str, ...]
    trained_on: list[str]
    ocr_scripts: tuple[str, ...] = ()


def write_model(model: Model, folder: Path) -> None:
    """Write a model into an existing folder. A published backbone is only named, and any other is copied in."""
    _check_finite(model.head, "the head has weights that are not finite numbers, so no model was written")
    weights = {name: weight.cpu().contiguous() for name, weight in model.head.state_dict().items()}
    (folder / _HEAD).write_bytes(safetensors.torch.save(weights))
    write_backbone(model.backbone, folder)
    index = _Index(
        format_version=FORMAT_VERSION,
        fingerprint=model.fingerprint,
        backbone=model.backbone.spec,
        head=model.head.shape,
        preprocessing=model.preprocessing,
        outputs=model.outputs,
        notes=model.notes,
        trained_on=sorted(model.trained_on),
        ocr_scripts=model.ocr_scripts,
    )
    write_document(folder / INDEX, index)


def read_model(folder: Path) -> Model:
    index = read_document(folder / INDEX, _Index, FORMAT_VERSION, ModelError)
    model = Model(
        head=_read_head(folder / _HEAD, index.head),
        backbone=read_backbone(index.backbone, folder),
        preprocessing=index.preprocessing,
        outputs=index.outputs,
        notes=index.notes,
        trained_on=frozenset(index.trained_on),
        ocr_scripts=index.ocr_scripts,
    )
    if model.fingerprint != index.fingerprint:
        raise ModelError(
            f"the weights of {folder} are not those it was trained with: "
            f"a file in it is damaged, or the published {index.backbone} has changed"
        )
    return model


def write_split(held_out: Mapping[str, bool], folder: Path) -> None:
    """Record, by content hash, whether each meme was held out for validation."""
    (folder / _SPLIT).write_bytes(msgspec.json.encode(held_out))


def read_split(folder: Path) -> dict[str, bool]:
    try:
        return msgspec.json.decode((folder / _SPLIT).read_bytes(), type=dict[str, bool])
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError(f"{folder} has no split to keep: {error}") from error


def has_split(folder: Path) -> bool:
    return (folder / _SPLIT).is_file()


def _read_head(path: Path, shape: HeadShape) -> Head:
    head = Head(shape).eval()
    try:
        head.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} is missing or damaged: {error}") from error
    except RuntimeError as error:
        raise ModelError(f"{path} does not fit {INDEX}: {error}") from error
    _check_finite(head, f"{path} has weights that are not finite numbers: train the model again")
    return head


def _check_finite(head: Head, message: str) -> None:
    if not all(weight.isfinite().all() for weight in head.parameters()):
        raise ModelError(message)
