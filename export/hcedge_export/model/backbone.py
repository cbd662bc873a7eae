"""Loading a CLIP or SigLIP backbone through open_clip, and storing it in a model folder."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import open_clip
import safetensors.torch
import torch
from msgspec import UNSET
from tokenizers import Tokenizer

from hcedge.bundle.settings import Tokenization
from hcedge.host.progress import log
from hcedge_export.errors import ModelError
from hcedge_export.model.architecture import Architecture, named_architecture, read_architecture
from hcedge_export.model.tokenizer import TOKENIZER_FILE, clip_tokenizer, siglip_tokenization, siglip_tokenizer

DEFAULT_BACKBONE = "ViT-L-14"
MULTILINGUAL_BACKBONE = "ViT-B-16-SigLIP2"

_CONFIG = "open_clip_config.json"
_TOWERS = "towers.safetensors"


class BackboneSpec(msgspec.Struct, frozen=True):
    """Everything about a backbone but its weights and its vocabulary."""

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
    """Two frozen towers and their tokenizer. The linear projections into the shared embedding space are taken off."""

    spec: BackboneSpec
    clip: Any
    tokenizer: Tokenizer = field(default_factory=clip_tokenizer)

    @cached_property
    def tokenization(self) -> Tokenization:
        """How a caption is cleaned and framed for this text tower."""
        return Tokenization() if self.spec.architecture.siglip is UNSET else siglip_tokenization(self.tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the features. CLIP has only one vocabulary, so only SigLIP's is included."""
        digest = hashlib.sha256(msgspec.json.encode((self.spec.architecture, self.spec.mean, self.spec.std)))
        if self.spec.architecture.siglip is not UNSET:
            digest.update(msgspec.json.encode(self.tokenizer.get_vocab(), order="sorted"))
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
        name: One of open_clip's names, or a folder with `open_clip_config.json` and weights. A SigLIP folder also
            needs its `tokenizer.json`.
        pretrained: One of open_clip's tags, or a weights file. The default is "openai" for CLIP and "webli" for SigLIP.
    """
    folder = Path(name.removeprefix("local-dir:"))
    if name not in open_clip.list_models() and (folder / _CONFIG).is_file():
        return _load_folder(folder, pretrained)
    name = name.replace("/", "-")
    architecture = named_architecture(name)
    is_file = pretrained and not open_clip.get_pretrained_cfg(name, pretrained) and Path(pretrained).is_file()
    usual_tag = "openai" if architecture.siglip is UNSET else "webli"
    tag = None if is_file else (pretrained or usual_tag).lower().replace("-", "_")
    if tag:
        if not (published := open_clip.get_pretrained_cfg(name, tag)):
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
            raise ModelError(f"{name} has no weights {tag!r}: give --pretrained a file or one of its tags ({tags})")
        if published.get("quick_gelu"):
            architecture = msgspec.structs.replace(architecture, quick_gelu=True)
    return _create(name, tag or pretrained, BackboneSpec(name, tag, architecture), _tokenizer(architecture))


def assemble_backbone(spec: BackboneSpec, weights: Mapping[str, torch.Tensor], folder: Path | None = None) -> Backbone:
    """Build the towers around weights that have open_clip's names. `folder` may hold a SigLIP's tokenizer."""
    siglip = spec.architecture.siglip
    with torch.device("meta"):  # skips the random initialisation
        if siglip is UNSET:
            clip = open_clip.CLIP(**msgspec.to_builtins(spec.architecture))
        else:
            clip = open_clip.CustomTextCLIP(
                siglip.embed_dim, *msgspec.to_builtins((siglip.vision_cfg, siglip.text_cfg))
            )
    clip = _without_projections(clip)
    try:
        clip.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
    except RuntimeError as error:
        raise ModelError(f"the encoders' weights do not fit {spec}: {error}") from error
    if siglip is UNSET:  # the causal mask is no weight, so it is still on the meta device
        clip.attn_mask = torch.full(clip.attn_mask.shape, -torch.inf).triu(1)
    return Backbone(spec, clip.requires_grad_(False), _tokenizer(spec.architecture, folder))


def write_backbone(backbone: Backbone, folder: Path) -> None:
    """Copy a backbone into a model folder, unless it is a published one that its spec is enough to load again."""
    if backbone.spec.tag is None:
        weights = {name: weight.cpu().contiguous() for name, weight in backbone.clip.state_dict().items()}
        (folder / _TOWERS).write_bytes(safetensors.torch.save(weights))
        if backbone.spec.architecture.siglip is not UNSET:
            (folder / TOKENIZER_FILE).write_text(backbone.tokenizer.to_str(), encoding="utf-8")


def read_backbone(spec: BackboneSpec, folder: Path) -> Backbone:
    """Load the backbone of a model folder."""
    if spec.tag is None:
        try:
            return assemble_backbone(spec, safetensors.torch.load_file(folder / _TOWERS), folder)
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"{folder / _TOWERS} is missing or damaged: {error}") from error
    if not is_published(spec):
        raise ModelError(f"{folder} names {spec}, which this open_clip does not publish")
    return load_backbone(spec.name, spec.tag)


def is_published(spec: BackboneSpec) -> bool:
    return (spec.name, spec.tag) in open_clip.list_pretrained()


def _load_folder(folder: Path, pretrained: str | None) -> Backbone:
    if pretrained:
        raise ModelError(f"{folder} holds its own weights: leave out --pretrained")
    try:
        config = json.loads((folder / _CONFIG).read_bytes())["model_cfg"]
    except (ValueError, KeyError) as error:
        raise ModelError(f"{folder / _CONFIG} is damaged or has no model_cfg: {error}") from error
    architecture = read_architecture(str(folder), config)
    # The bundle names its backbone, and must not reveal the user's paths.
    spec = BackboneSpec("CLIP" if architecture.siglip is UNSET else "SigLIP", None, architecture)
    return _create(f"local-dir:{folder}", None, spec, _tokenizer(architecture, folder))


def _tokenizer(architecture: Architecture, folder: Path | None = None) -> Tokenizer:
    if architecture.siglip is UNSET:
        return clip_tokenizer()
    return siglip_tokenizer(folder or architecture.siglip.text_cfg.hf_tokenizer_name, architecture.text_cfg.vocab_size)


def _create(name: str, pretrained: str | None, spec: BackboneSpec, tokenizer: Tokenizer) -> Backbone:
    log.info("Loading %s", spec)
    # For a weights file, open_clip would assume CLIP's pixel statistics. Every SigLIP maps pixels to [-1, 1].
    is_siglip_file = spec.architecture.siglip is not UNSET and spec.tag is None and pretrained
    try:
        clip = open_clip.create_model(
            name,
            pretrained,
            force_quick_gelu=spec.architecture.quick_gelu,
            force_preprocess_cfg={"mean": (0.5,) * 3, "std": (0.5,) * 3} if is_siglip_file else None,
            require_pretrained=True,
        )
    except Exception as error:  # a failed download or an unfit file, in any of several libraries
        raise ModelError(f"cannot load {name}: {error}") from error
    preprocessing = clip.visual.preprocess_cfg
    spec = msgspec.structs.replace(spec, mean=tuple(preprocessing["mean"]), std=tuple(preprocessing["std"]))
    return Backbone(spec, _without_projections(clip), tokenizer)


def _without_projections(clip: Any) -> Any:
    """The head begins with linear projections of its own, which take their place."""
    if isinstance(clip, open_clip.CustomTextCLIP):
        clip.text.text_projection = clip.logit_scale = clip.logit_bias = None
    else:
        clip.visual.proj = clip.text_projection = clip.logit_scale = None
    return clip.eval().requires_grad_(False)
