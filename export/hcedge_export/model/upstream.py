"""Reading a checkpoint of the original Hate-CLIPper code, which holds weights and no hyperparameters."""

import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import Tensor

from hcedge_export.errors import ModelError
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.model.reference import HATEFUL, Model, default_preprocessing
from hcedge_export.model.upstream_towers import Weights, read_towers

# Training-time extras that the served score never reads: unimodal, fine-grained and "super" heads.
_SIDE_HEADS = re.compile(r"((pre_)?output_(image|text)|output_(pc\d|attack\d|super))(\.\d+)?\.(weight|bias)")

_CAPTION_MODES = {
    "none": "the caption is the meme's own text",
    "replace_text": "the caption must be a description of the image, made as in training",
    "concat_with_text": "the caption must be the meme's text, then ' [SEP] ', then a description of the image",
}


@dataclass(frozen=True)
class Assumptions:
    """What a checkpoint's shapes cannot settle. None takes upstream's default."""

    fusion: Literal["align", "cross", "cross_nd"] | None = None
    activation: Literal["quick_gelu", "gelu"] | None = None
    caption_mode: str | None = None
    repair_captions: bool | None = None
    image_heads: int | None = None
    text_heads: int | None = None


def read_checkpoint(path: Path, assumptions: Assumptions) -> Model:
    caption_mode = assumptions.caption_mode or "none"
    if caption_mode not in _CAPTION_MODES:
        raise ModelError(f"caption mode {caption_mode} needs a second caption. hcedge runs {', '.join(_CAPTION_MODES)}")
    activation, repair = assumptions.activation or "quick_gelu", assumptions.repair_captions is not False
    weights = Weights(_load(path), path)
    backbone = read_towers(weights, activation == "quick_gelu", assumptions.image_heads, assumptions.text_heads)
    head = _read_head(weights, assumptions.fusion)
    vision, text = backbone.spec.architecture.vision_cfg, backbone.spec.architecture.text_cfg
    if (head.shape.image_projection[0], head.shape.text_projection[0]) != (vision.width, text.width):
        raise ModelError(f"{path}: the projections do not fit the encoders' widths")
    if unknown := [name for name in weights.unread if not _SIDE_HEADS.fullmatch(name)]:
        raise ModelError(f"{path} has weights that hcedge does not know, and that may change the score: {unknown[:8]}")

    def note(given: object, statement: str, option: str) -> str:
        return f"{'Assumed' if given is None else 'Stated'}: {statement} ({option})."

    notes = [
        "Imported from a checkpoint of the original Hate-CLIPper code, with its own encoder weights.",
        note(assumptions.activation, f"the activation is {activation}", "--activation"),
        note(
            assumptions.caption_mode,
            f"caption mode {caption_mode}, so {_CAPTION_MODES[caption_mode]}",
            "--caption-mode",
        ),
        note(
            assumptions.repair_captions,
            f"captions were {'' if repair else 'not '}repaired with ftfy, which transformers 4 does and 5 does not",
            "--repair-captions, --no-repair-captions",
        ),
        note(assumptions.image_heads, f"{vision.width // vision.head_width} image attention heads", "--image-heads"),
        note(assumptions.text_heads, f"{text.heads} text attention heads", "--text-heads"),
    ]
    if assumptions.fusion:
        notes.append(note(assumptions.fusion, f"the fusion is {assumptions.fusion}", "--fusion"))
    if side_heads := sorted({name.split(".")[0] for name in weights.unread}):
        notes.append(f"Left out, because the score does not use them: {', '.join(side_heads)}.")
    preprocessing = msgspec.structs.replace(default_preprocessing(backbone), repair_captions=repair)
    return Model(backbone, head, preprocessing, (HATEFUL,), tuple(notes))


def _load(path: Path) -> dict[str, Tensor]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} holds Python objects besides weights, and loading those could run code. "
            "If you trust it, load it yourself and save only {'state_dict': ...}"
        ) from error
    except Exception as error:  # torch raises many types on a foreign or cut-off file
        raise ModelError(f"{path} is not a whole PyTorch checkpoint, nor a model folder") from error
    weights = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise ModelError(f"{path} has no state_dict, so it is no Hate-CLIPper checkpoint")
    return {str(name): weight for name, weight in weights.items()}


def _read_head(weights: Weights, fusion: str | None) -> Head:
    stacks = {
        "image_projection": list(_projection(weights, "image_map")),
        "text_projection": list(_projection(weights, "text_map")),
        "classifier": [*_sequence(weights, "pre_output", first=1), weights.linear("output")],
    }
    image, text, classifier = ((layers[0][0].shape[1], *(len(w) for w, _ in layers)) for layers in stacks.values())
    if classifier[-1] != 1:
        raise ModelError(f"{weights.path} has {classifier[-1]} outputs, and hcedge imports binary classifiers only")
    fusion = _settle_fusion(weights.path, fusion, dim=image[-1], fused_width=classifier[0])
    if fusion == "cross_nd":  # zeroing the matrix's diagonal is zeroing the weights that read it
        weight, bias = stacks["classifier"][0]
        stacks["classifier"][0] = weight * (1 - torch.eye(image[-1])).flatten(), bias
    with torch.device("meta"):
        head = Head(HeadShape("align" if fusion == "align" else "cross", image, text, classifier[1:-1]))
    state = {
        f"{stack}.{index}.{part}": tensor
        for stack, layers in stacks.items()
        for index, layer in enumerate(layers)
        for part, tensor in zip(("weight", "bias"), layer, strict=True)
    }
    try:
        head.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ModelError(f"{weights.path}: the head's layers do not fit each other: {error}") from error
    return head.eval()


def _projection(weights: Weights, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    if f"{name}.0.bias" in weights.unread:
        yield from _sequence(weights, name, first=0)
    else:  # use_pretrained_map: CLIP's own projection, which has no bias, then a ReLU and a layer
        clip_projection = weights.take(f"{name}.0.weight")
        yield clip_projection, torch.zeros(len(clip_projection))
        yield weights.linear(f"{name}.2")


def _sequence(weights: Weights, name: str, first: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Upstream's linear layers stand three apart, with a ReLU and a dropout between."""
    while f"{name}.{first}.weight" in weights.unread:
        yield weights.linear(f"{name}.{first}")
        first += 3


def _settle_fusion(path: Path, stated: str | None, *, dim: int, fused_width: int) -> str:
    fitting = [
        name for name, width in (("align", dim), ("cross", dim**2), ("cross_nd", dim**2)) if width == fused_width
    ]
    if not fitting:
        raise ModelError(f"{path} fuses two vectors of {dim} into {fused_width}. hcedge imports align and cross heads")
    if stated is None and len(fitting) > 1:
        raise ModelError(
            f"{path} has a cross-shaped head, and shapes cannot tell which: give --fusion cross or cross_nd"
        )
    if stated is not None and stated not in fitting:
        raise ModelError(f"{path} cannot be --fusion {stated}: its shapes are those of {' or '.join(fitting)}")
    return stated or fitting[0]
