"""Reading a checkpoint of the original Hate-CLIPper code, which holds weights and no hyperparameters."""

import argparse
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Literal, get_args

import msgspec
import torch
from torch import Tensor

from hcedge.bundle.settings import HATEFUL, Output
from hcedge_export.errors import ModelError
from hcedge_export.model.head import Fusion, Head, HeadShape, fused_width
from hcedge_export.model.reference import Model, default_preprocessing
from hcedge_export.model.upstream_towers import Weights, read_towers

_DEFAULT_IMAGE_SIZE = 224
# Lightning saves the command line's arguments with the weights. Building these classes only stores values.
_PLAIN_CLASSES = (argparse.Namespace, PosixPath)
_COMPILED_PREFIX = "_orig_mod."  # torch.compile puts it in the names of a compiled module's weights.

# The unimodal heads and the "super" head over all logits only help training. No served score reads them.
_SIDE_HEADS = re.compile(r"((pre_)?output_(image|text)|output_super)(\.\d+)?\.(weight|bias)")

# The order of upstream's fine-grained heads. None is "no category" or "no attack", which the others already tell.
_FINE_GRAINED = {
    "pc": ("disability", "nationality", None, "race", "religion", "sex"),
    "attack": (None, "contempt", "dehumanizing", "exclusion", "inciting_violence", "inferiority", "mocking", "slurs"),
}
_PROPAGANDA = (
    "Black-and-white Fallacy/Dictatorship",
    "Name calling/Labeling",
    "Smears",
    "Reductio ad hitlerum",
    "Transfer",
    "Appeal to fear/prejudice",
    "Loaded Language",
    "Slogans",
    "Causal Oversimplification",
    "Glittering generalities (Virtue)",
    "Flag-waving",
    "Misrepresentation of Someone's Position (Straw Man)",
    "Exaggeration/Minimisation",
    "Repetition",
    "Appeal to (Strong) Emotions",
    "Doubt",
    "Obfuscation, Intentional vagueness, Confusion",
    "Whataboutism",
    "Thought-terminating cliché",
    "Presenting Irrelevant Data (Red Herring)",
    "Appeal to authority",
    "Bandwagon",
)

_CAPTION_MODES = {
    "none": "the caption is the meme's own text",
    "replace_text": "the caption must be a description of the image, made as in training",
    "concat_with_text": "the caption must be the meme's text, then ' [SEP] ', then a description of the image",
}


@dataclass(frozen=True)
class Assumptions:
    """The settings that a checkpoint's shapes cannot tell. None stands for upstream's default."""

    fusion: Fusion | None = None
    activation: Literal["quick_gelu", "gelu"] | None = None
    caption_mode: str | None = None
    repair_captions: bool | None = None
    image_heads: int | None = None
    text_heads: int | None = None
    image_size: int | None = None


def read_checkpoint(path: Path, assumptions: Assumptions) -> Model:
    """Build a model from a checkpoint. Its notes record each setting that was assumed or stated."""
    caption_mode = assumptions.caption_mode or "none"
    if caption_mode not in _CAPTION_MODES:
        raise ModelError(f"caption mode {caption_mode} needs a second caption. hcedge runs {', '.join(_CAPTION_MODES)}")
    activation, repair = assumptions.activation or "quick_gelu", assumptions.repair_captions is not False
    weights = Weights(_load(path), path)
    backbone = read_towers(weights, activation == "quick_gelu", assumptions.image_heads, assumptions.text_heads)
    head, outputs = _read_head(weights, assumptions.fusion)
    vision, text = backbone.spec.architecture.vision_cfg, backbone.spec.architecture.text_cfg
    if (head.shape.image_projection[0], head.shape.text_projection[0]) != (vision.width, text.width):
        raise ModelError(f"{path}: the projections do not fit the encoders' widths")
    if unknown := [name for name in weights.unread if not _SIDE_HEADS.fullmatch(name)]:
        raise ModelError(f"{path} has weights that hcedge does not know, and that may change the score: {unknown[:8]}")

    image_size = assumptions.image_size or _DEFAULT_IMAGE_SIZE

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
        note(assumptions.image_size, f"images were first resized to {image_size} pixels", "--image-size"),
        note(assumptions.image_heads, f"{vision.width // vision.head_width} image attention heads", "--image-heads"),
        note(assumptions.text_heads, f"{text.heads} text attention heads", "--text-heads"),
    ]
    if assumptions.fusion:
        notes.append(note(assumptions.fusion, f"the fusion is {assumptions.fusion}", "--fusion"))
    if len(outputs) > 1:
        notes.append("Assumed: the outputs are in the order of upstream's data sets.")
    if side_heads := sorted({name.split(".")[0] for name in weights.unread}):
        notes.append(f"Left out, because the score does not use them: {', '.join(side_heads)}.")
    preprocessing = msgspec.structs.replace(
        default_preprocessing(backbone),
        repair_captions=repair,
        unescape_html=False,
        first_size=None if image_size == vision.image_size else image_size,
    )
    return Model(backbone, head, preprocessing, outputs, tuple(notes))


def _load(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals(list(_PLAIN_CLASSES)):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} holds Python objects besides weights, and loading those could run code. "
            "If you trust it, load it yourself and save only {'state_dict': ...}"
        ) from error
    except Exception as error:  # PyTorch raises many types on a foreign or truncated file.
        raise ModelError(f"{path} is not a whole PyTorch checkpoint, nor a model folder") from error
    weights = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise ModelError(f"{path} has no state_dict, so it is not a Hate-CLIPper checkpoint")
    return {str(name).replace(_COMPILED_PREFIX, ""): weight for name, weight in weights.items()}


def _read_head(weights: Weights, stated_fusion: str | None) -> tuple[Head, tuple[Output, ...]]:
    last, outputs = _read_outputs(weights)
    stacks = {
        "image_projection": list(_projection(weights, "image_map")),
        "text_projection": list(_projection(weights, "text_map")),
        "classifier": [*_sequence(weights, "pre_output", first=1), last],
    }
    image, text, classifier = ((layers[0][0].shape[1], *(len(w) for w, _ in layers)) for layers in stacks.values())
    fusion = _settle_fusion(weights, stated_fusion, dim=image[-1], width=classifier[0])
    layers = {f"{stack}.{index}": layer for stack, layers in stacks.items() for index, layer in enumerate(layers)}
    if fusion == "cmaf":
        layers |= {"query": weights.linear("gen_query"), "key": weights.linear("gen_key")}
    state = {f"{name}.{part}": layer[i] for name, layer in layers.items() for i, part in enumerate(("weight", "bias"))}
    with torch.device("meta"):  # The checkpoint's own memory-mapped tensors become the weights.
        head = Head(HeadShape(fusion, image, text, classifier[1:-1], len(outputs)))
    try:
        head.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ModelError(f"{weights.path}: the head's layers do not fit each other: {error}") from error
    return head.eval(), outputs


def _read_outputs(weights: Weights) -> tuple[tuple[Tensor, Tensor], tuple[Output, ...]]:
    """The output layer and the fine-grained heads read the same features, so they become one layer."""
    layers = [weights.linear("output")]
    if (count := len(layers[0][1])) not in (1, len(_PROPAGANDA)):
        raise ModelError(f"{weights.path} has {count} outputs, and upstream's models have 1 or {len(_PROPAGANDA)}")
    outputs = [HATEFUL] if count == 1 else [Output(name) for name in _PROPAGANDA]
    if "output_pc1.weight" in weights.unread:
        for group, names in _FINE_GRAINED.items():
            for number, name in enumerate(names, start=1):
                layer = weights.linear(f"output_{group}{number}")
                if name:
                    layers.append(layer)
                    outputs.append(Output(f"{group}.{name}", auxiliary=True))
    return (torch.cat([weight for weight, _ in layers]), torch.cat([bias for _, bias in layers])), tuple(outputs)


def _projection(weights: Weights, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    if f"{name}.0.bias" in weights.unread:
        yield from _sequence(weights, name, first=0)
    else:  # With use_pretrained_map, CLIP's own projection, which has no bias, is followed by a ReLU and a layer.
        clip_projection = weights.take(f"{name}.0.weight")
        yield clip_projection, torch.zeros(len(clip_projection))
        yield weights.linear(f"{name}.2")


def _sequence(weights: Weights, name: str, first: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the linear layers of an `nn.Sequential`. They stand three apart, with a ReLU and a dropout between."""
    while f"{name}.{first}.weight" in weights.unread:
        yield weights.linear(f"{name}.{first}")
        first += 3


def _settle_fusion(weights: Weights, stated: str | None, *, dim: int, width: int) -> Fusion:
    attends = "gen_query.weight" in weights.unread
    fitting: list[Fusion] = [f for f in get_args(Fusion) if fused_width(f, dim) == width and (f == "cmaf") == attends]
    if not fitting:
        raise ModelError(f"{weights.path} fuses two vectors of {dim} into {width}, as none of upstream's fusions does")
    if stated is None and len(fitting) > 1:
        raise ModelError(f"shapes cannot tell the fusion of {weights.path}: give --fusion {' or '.join(fitting)}")
    if stated is not None and stated not in fitting:
        raise ModelError(f"{weights.path} cannot be --fusion {stated}: its shapes are those of {' or '.join(fitting)}")
    return fitting[fitting.index(stated) if stated else 0]
