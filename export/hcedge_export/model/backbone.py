"""CLIP backbones, through open_clip."""

import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import open_clip
import torch

from hcedge.host.progress import log
from hcedge_export.errors import ModelError

DEFAULT_BACKBONE = "ViT-L-14"
VOCABULARY_SIZE = 49408


class VisionShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    image_size: int = 224
    patch_size: int = 16
    width: int = 768
    layers: int = 12
    head_width: int = 64
    mlp_ratio: float = 4.0


class TextShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    context_length: int = 77
    vocab_size: int = VOCABULARY_SIZE
    width: int = 512
    layers: int = 12
    heads: int = 8
    mlp_ratio: float = 4.0


class Architecture(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An open_clip model configuration, with only the fields of a standard CLIP ViT."""

    embed_dim: int
    vision_cfg: VisionShape
    text_cfg: TextShape
    quick_gelu: bool = False

    def __post_init__(self) -> None:
        if self.text_cfg.vocab_size != VOCABULARY_SIZE:
            raise ValueError("its vocabulary is not CLIP's")
        if self.vision_cfg.image_size % self.vision_cfg.patch_size:
            raise ValueError("its image is not a whole number of patches")

    @property
    def cost(self) -> float:
        """About how many multiplications one meme takes."""
        image, text = self.vision_cfg, self.text_cfg
        towers = ((image, (image.image_size // image.patch_size) ** 2 + 1), (text, 26))
        return sum(tokens * shape.layers * (4 + 2 * shape.mlp_ratio) * shape.width**2 for shape, tokens in towers)


class BackboneSpec(msgspec.Struct, frozen=True):
    """Everything about a backbone but its weights."""

    name: str
    tag: str | None
    """open_clip's name for published weights. Without one, a model folder holds the weights itself."""
    architecture: Architecture
    mean: tuple[float, float, float] = open_clip.OPENAI_DATASET_MEAN
    std: tuple[float, float, float] = open_clip.OPENAI_DATASET_STD

    def __str__(self) -> str:
        return f"{self.name} ({self.tag or 'own weights'}, {'QuickGELU' if self.architecture.quick_gelu else 'GELU'})"


@dataclass(frozen=True)
class Backbone:
    """Frozen towers that end at their last LayerNorm: CLIP's own projections are taken off."""

    spec: BackboneSpec
    clip: Any

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the features."""
        digest = hashlib.sha256(msgspec.json.encode((self.spec.architecture, self.spec.mean, self.spec.std)))
        return hash_weights(self.clip.state_dict(), digest.digest())


def hash_weights(weights: Mapping[str, torch.Tensor], salt: bytes) -> str:
    digest = hashlib.sha256(salt)
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().contiguous().numpy().data)
    return digest.hexdigest()


def load_backbone(name: str, pretrained: str | None = None) -> Backbone:
    """Load an open_clip model.

    Args:
        name: One of open_clip's names, or a folder with `open_clip_config.json` and weights.
        pretrained: One of open_clip's tags, or a weights file. By default, OpenAI's weights.
    """
    folder = Path(name.removeprefix("local-dir:"))
    if name not in open_clip.list_models() and (folder / "open_clip_config.json").is_file():
        return _load_folder(folder, pretrained)
    name = name.replace("/", "-")
    architecture = named_architecture(name)
    is_file = pretrained and not open_clip.get_pretrained_cfg(name, pretrained) and Path(pretrained).is_file()
    tag = None if is_file else (pretrained or "openai").lower().replace("-", "_")
    if tag:
        if not (published := open_clip.get_pretrained_cfg(name, tag)):
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
            raise ModelError(f"{name} has no weights {tag!r}: give --pretrained a file or one of its tags ({tags})")
        if published.get("quick_gelu"):
            architecture = msgspec.structs.replace(architecture, quick_gelu=True)
    return _create(name, tag or pretrained, BackboneSpec(name, tag, architecture))


def is_published(spec: BackboneSpec) -> bool:
    return (spec.name, spec.tag) in open_clip.list_pretrained()


def named_architecture(name: str) -> Architecture:
    config = open_clip.get_model_config(name) if ":" not in name else None
    if config is None:
        close = difflib.get_close_matches(name, open_clip.list_models()) or ["ViT-B-32", "ViT-B-16", DEFAULT_BACKBONE]
        raise ModelError(
            f"{name!r} is neither an open_clip model nor a folder with open_clip_config.json. Try {', '.join(close)}"
        )
    return read_architecture(name, config)


def read_architecture(name: str, config: object) -> Architecture:
    try:
        return msgspec.convert(config, Architecture)
    except msgspec.ValidationError as error:
        raise ModelError(f"{name} is not a standard CLIP ViT, the only kind that hcedge exports: {error}") from error


def assemble_backbone(spec: BackboneSpec, weights: Mapping[str, torch.Tensor]) -> Backbone:
    """Build the towers around weights under open_clip's names."""
    with torch.device("meta"):  # skips the random initialisation
        clip = _without_projections(open_clip.CLIP(**msgspec.to_builtins(spec.architecture)))
    try:
        clip.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
    except RuntimeError as error:
        raise ModelError(f"the encoders' weights do not fit {spec}: {error}") from error
    clip.attn_mask = torch.full(clip.attn_mask.shape, -torch.inf).triu(1)
    return Backbone(spec, clip.requires_grad_(False))


def _load_folder(folder: Path, pretrained: str | None) -> Backbone:
    if pretrained:
        raise ModelError(f"{folder} holds its own weights: leave out --pretrained")
    try:
        config = json.loads((folder / "open_clip_config.json").read_bytes())["model_cfg"]
    except (ValueError, KeyError) as error:
        raise ModelError(f"{folder / 'open_clip_config.json'} is damaged or has no model_cfg: {error}") from error
    # The bundle names its backbone, and must not reveal the user's paths.
    return _create(f"local-dir:{folder}", None, BackboneSpec("CLIP", None, read_architecture(str(folder), config)))


def _create(name: str, pretrained: str | None, spec: BackboneSpec) -> Backbone:
    log.info("Loading %s", spec)
    try:
        clip = open_clip.create_model(
            name, pretrained, force_quick_gelu=spec.architecture.quick_gelu, require_pretrained=True
        )
    except Exception as error:  # a failed download or an unfit file, in any of several libraries
        raise ModelError(f"cannot load {name}: {error}") from error
    preprocessing = clip.visual.preprocess_cfg
    spec = msgspec.structs.replace(spec, mean=tuple(preprocessing["mean"]), std=tuple(preprocessing["std"]))
    return Backbone(spec, _without_projections(clip))


def _without_projections(clip: Any) -> Any:
    clip.visual.proj = clip.text_projection = clip.logit_scale = None
    return clip.eval().requires_grad_(False)
