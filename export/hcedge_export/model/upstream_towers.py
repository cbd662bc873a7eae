"""Building open_clip towers from an upstream checkpoint, whose weights have transformers' names."""

from dataclasses import dataclass
from math import isqrt
from pathlib import Path

import torch
from torch import Tensor

from hcedge_export.errors import ModelError
from hcedge_export.model.architecture import read_architecture
from hcedge_export.model.backbone import Backbone, BackboneSpec, assemble_backbone

_NAMES = {
    "visual.class_embedding": "image_encoder.embeddings.class_embedding",
    "visual.conv1.weight": "image_encoder.embeddings.patch_embedding.weight",
    "visual.positional_embedding": "image_encoder.embeddings.position_embedding.weight",
    "token_embedding.weight": "text_encoder.embeddings.token_embedding.weight",
    "positional_embedding": "text_encoder.embeddings.position_embedding.weight",
}
_NORMS = {
    "visual.ln_pre": "image_encoder.pre_layrnorm",  # transformers' own spelling
    "visual.ln_post": "image_encoder.post_layernorm",
    "ln_final": "text_encoder.final_layer_norm",
}
_BLOCK_LAYERS = {
    "ln_1": "layer_norm1",
    "attn.out_proj": "self_attn.out_proj",
    "ln_2": "layer_norm2",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}
_SIZES = {768: "B", 1024: "L", 1280: "H", 1408: "g", 1664: "bigG"}
_SIXTEEN_HEADS = (1280, 1408, 1664)  # the image towers of H, g and bigG; every other CLIP has heads 64 wide


@dataclass
class Weights:
    """A checkpoint's tensors. Reading one removes it, so what is left at the end was not understood."""

    unread: dict[str, Tensor]
    path: Path

    def take(self, name: str) -> Tensor:
        if name not in self.unread:
            raise ModelError(f"{self.path} has no {name}, so it is not a whole Hate-CLIPper checkpoint")
        weight = self.unread.pop(name).float()
        if not weight.sum().isfinite():
            raise ModelError(f"{self.path}: {name} holds NaN or infinity, so its training diverged")
        return weight

    def linear(self, name: str) -> tuple[Tensor, Tensor]:
        return self.take(f"{name}.weight"), self.take(f"{name}.bias")


def read_towers(weights: Weights, quick_gelu: bool, image_heads: int | None, text_heads: int | None) -> Backbone:
    if "text_encoder.embeddings.word_embeddings.weight" in weights.unread:
        raise ModelError(f"{weights.path} has a text encoder that is not CLIP's, which hcedge cannot export")
    if not any(name.startswith("image_encoder.") for name in weights.unread):
        raise ModelError(
            f"{weights.path} has no image encoder: it is not Hate-CLIPper's, or its caption mode is replace_image"
        )
    state = {ours: weights.take(theirs) for ours, theirs in _NAMES.items()}
    for ours, theirs in _NORMS.items():
        state[f"{ours}.weight"], state[f"{ours}.bias"] = weights.linear(theirs)
    vision = _read_blocks(weights, "image_encoder", "visual.transformer", state)
    text = _read_blocks(weights, "text_encoder", "transformer", state)

    width, _, patch, _ = state["visual.conv1.weight"].shape
    size = patch * isqrt(len(state["visual.positional_embedding"]) - 1)
    image_heads = _heads(width, image_heads or (16 if width in _SIXTEEN_HEADS else None), "--image-heads")
    vocabulary, text_width = state["token_embedding.weight"].shape
    config = {
        "embed_dim": text_width,
        "quick_gelu": quick_gelu,
        "vision_cfg": vision | {"image_size": size, "patch_size": patch, "head_width": width // image_heads},
        "text_cfg": text
        | {
            "context_length": len(state["positional_embedding"]),
            "vocab_size": vocabulary,
            "heads": _heads(text_width, text_heads, "--text-heads"),
        },
    }
    name = f"ViT-{_SIZES.get(width, width)}-{patch}{'' if size == 224 else f'-{size}'}"
    return assemble_backbone(BackboneSpec(name, None, read_architecture(str(weights.path), config)), state)


def _read_blocks(weights: Weights, encoder: str, transformer: str, state: dict[str, Tensor]) -> dict[str, float]:
    """Move one encoder's blocks into `state`, and return their shape."""
    weights.unread.pop(f"{encoder}.embeddings.position_ids", None)  # Older transformers saved this plain range.
    layers = 0
    while not layers or f"{encoder}.encoder.layers.{layers}.mlp.fc1.weight" in weights.unread:
        source, block = f"{encoder}.encoder.layers.{layers}", f"{transformer}.resblocks.{layers}"
        for ours, theirs in _BLOCK_LAYERS.items():
            state[f"{block}.{ours}.weight"], state[f"{block}.{ours}.bias"] = weights.linear(f"{source}.{theirs}")
        for part in ("weight", "bias"):
            qkv = [weights.take(f"{source}.self_attn.{letter}_proj.{part}") for letter in "qkv"]
            state[f"{block}.attn.in_proj_{part}"] = torch.cat(qkv)
        layers += 1
    hidden, width = state[f"{block}.mlp.c_fc.weight"].shape
    ratio = (hidden + 0.5) / width if hidden % width else hidden / width  # open_clip rounds width * ratio down.
    return {"width": width, "layers": layers, "mlp_ratio": ratio}


def _heads(width: int, stated: int | None, option: str) -> int:
    if width % (stated or 64):
        raise ModelError(
            f"an encoder {width} wide cannot have {f'{stated} heads' if stated else 'heads 64 wide'}: give {option}"
        )
    return stated or width // 64
