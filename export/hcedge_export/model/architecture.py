"""Which open_clip configurations hcedge can export, and the shapes of their towers.

There are two families: CLIP's vision transformers, and SigLIP and SigLIP 2 at a fixed resolution. The structs here
forbid unknown fields, so a configuration with any option that would change the computation is refused before its
weights are downloaded.
"""

import difflib
from typing import Annotated, Any, Literal

import msgspec
import open_clip
import timm
import torch
from msgspec import UNSET, UnsetType

from hcedge_export.errors import ModelError

CLIP_VOCABULARY_SIZE = 49408

_MEAN_CAPTION_TOKENS = 26  # in Harm-C, with CLIP's tokenizer
# The English vocabularies have under 50,000 tokens, and the multilingual ones 250,000 or more.
_SMALLEST_MULTILINGUAL_VOCABULARY = 100_000
_SUGGESTIONS = ("ViT-B-32", "ViT-B-16", "ViT-L-14", "ViT-B-16-SigLIP2")


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a configuration in which every field is known."""


class VisionShape(_Strict, frozen=True):
    image_size: int = 224
    patch_size: int = 16
    width: int = 768
    layers: int = 12
    head_width: int = 64
    mlp_ratio: float = 4.0


class TextShape(_Strict, frozen=True):
    context_length: int = 77
    vocab_size: int = CLIP_VOCABULARY_SIZE
    width: int = 512
    layers: int = 12
    heads: int = 8
    mlp_ratio: float = 4.0


class _SiglipVision(_Strict, frozen=True):
    image_size: int
    timm_model_name: Annotated[str, msgspec.Meta(pattern=r"^vit_[a-z0-9]+_patch\d+_siglip_\d+$")]
    timm_pool: Literal["map"]
    timm_proj: Literal["none"]
    timm_model_pretrained: bool = False
    timm_model_kwargs: dict[Literal["img_size", "patch_size", "embed_dim", "depth", "num_heads"], int] = {}


class _SiglipText(TextShape, frozen=True, kw_only=True):
    hf_tokenizer_name: str
    tokenizer_kwargs: Annotated[dict[Literal["clean"], Literal["canonicalize"]], msgspec.Meta(min_length=1)]
    no_causal_mask: bool
    pool_type: Literal["last"]
    proj_bias: bool = False
    proj_type: Literal["linear", "none"] = "linear"
    norm_kwargs: dict[Literal["eps"], float] = {}
    act_kwargs: dict[Literal["approximate"], Literal["none", "tanh"]] = {}


class SiglipConfig(_Strict, frozen=True):
    """The open_clip configuration of a SigLIP model, whose image tower is one of timm's."""

    embed_dim: int
    vision_cfg: _SiglipVision
    text_cfg: _SiglipText
    init_logit_bias: float | None = None
    custom_text: bool = True

    def __post_init__(self) -> None:
        if self.vision_cfg.timm_model_pretrained or not (self.custom_text and self.text_cfg.no_causal_mask):
            raise ValueError("it needs custom_text and no_causal_mask, and no timm_model_pretrained")


class Architecture(_Strict, frozen=True):
    """The shapes of both towers. For CLIP, this is also the model's open_clip configuration.

    A backbone's fingerprint covers this struct's JSON. A new field must therefore default to UNSET, which is left out
    of the JSON, or every existing model folder would be refused as damaged.
    """

    embed_dim: int
    vision_cfg: VisionShape
    text_cfg: TextShape
    quick_gelu: bool = False
    siglip: SiglipConfig | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.siglip is UNSET and self.text_cfg.vocab_size != CLIP_VOCABULARY_SIZE:
            raise ValueError("its vocabulary is not CLIP's")
        if self.siglip is UNSET and self.vision_cfg.image_size % self.vision_cfg.patch_size:
            raise ValueError("its image is not a whole number of patches")

    @property
    def multilingual(self) -> bool:
        """Whether the text tower has a vocabulary for many languages and scripts."""
        return self.text_cfg.vocab_size >= _SMALLEST_MULTILINGUAL_VOCABULARY

    @property
    def cost(self) -> float:
        """About how many multiplications one meme takes. SigLIP pads every caption to its full context."""
        image, text = self.vision_cfg, self.text_cfg
        caption = _MEAN_CAPTION_TOKENS if self.siglip is UNSET else text.context_length
        towers = ((image, (image.image_size // image.patch_size) ** 2 + 1), (text, caption))
        return sum(tokens * shape.layers * (4 + 2 * shape.mlp_ratio) * shape.width**2 for shape, tokens in towers)


def named_architecture(name: str) -> Architecture:
    """The architecture of one of the models that open_clip lists."""
    config = open_clip.get_model_config(name) if ":" not in name else None
    if config is None:
        close = difflib.get_close_matches(name, open_clip.list_models()) or _SUGGESTIONS
        raise ModelError(
            f"{name!r} is neither an open_clip model nor a folder with open_clip_config.json. Try {', '.join(close)}"
        )
    return read_architecture(name, config)


def read_architecture(name: str, config: object) -> Architecture:
    """Check an open_clip configuration. `name` says in the error where it came from."""
    try:
        match config:
            case {"vision_cfg": {"timm_model_name": _}}:
                return _siglip_architecture(msgspec.convert(config, SiglipConfig))
        return msgspec.convert(config, Architecture)
    except (msgspec.ValidationError, RuntimeError) as error:  # timm raises RuntimeError for a name that it lacks
        raise ModelError(
            f"{name} is not a standard CLIP ViT or a SigLIP of fixed resolution, which hcedge can export: {error}"
        ) from error


def _siglip_architecture(config: SiglipConfig) -> Architecture:
    """The configuration only names its image tower, so the shapes are read from one built without weights."""
    vision = config.vision_cfg
    with torch.device("meta"):
        trunk: Any = timm.create_model(vision.timm_model_name, **msgspec.to_builtins(vision.timm_model_kwargs))
    block, width = trunk.blocks[0], trunk.embed_dim
    image = VisionShape(
        image_size=trunk.patch_embed.img_size[0],
        patch_size=trunk.patch_embed.patch_size[0],
        width=width,
        layers=len(trunk.blocks),
        head_width=block.attn.head_dim,
        mlp_ratio=block.mlp.fc1.out_features / width,
    )
    text = TextShape(*(getattr(config.text_cfg, field) for field in TextShape.__struct_fields__))
    return Architecture(config.embed_dim, image, text, siglip=config)
