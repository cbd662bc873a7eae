"""A tiny random SigLIP in an open_clip folder, with a tokenizer that is framed like SigLIP 2's."""

import json

import open_clip
import safetensors.torch
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.tiny import randomise_vectors

CONTEXT = 40
PAD, END = 0, 1


def byte_tokenizer(end="<eos>"):
    """One token for each byte, after the special tokens."""
    specials = ["<pad>", end]
    vocabulary = {token: index for index, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(specials)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=[(end, END)])
    return tokenizer


def write_siglip(folder, name="ViT-B-16-SigLIP2", image_size=32, end="<eos>"):
    """The published configuration with this name, shrunk."""
    torch.manual_seed(0)
    config = open_clip.get_model_config(name) | {"embed_dim": 64}
    trunk = {"img_size": image_size, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}
    config["vision_cfg"] |= {"image_size": image_size, "timm_model_kwargs": trunk}
    config["text_cfg"] |= {"context_length": CONTEXT, "vocab_size": 258, "width": 48, "heads": 3, "layers": 2}
    model = randomise_vectors(open_clip.CustomTextCLIP(**{key: config[key] for key in config.keys() - {"custom_text"}}))
    with torch.no_grad():  # timm's small fresh weights would make attention uniform, and hide mistakes in it
        for parameter in model.visual.parameters():
            if parameter.ndim == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
        model.visual.trunk.attn_pool.latent.normal_()
    folder.mkdir(parents=True)
    document = {"model_cfg": config, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (folder / "open_clip_config.json").write_text(json.dumps(document))
    safetensors.torch.save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    byte_tokenizer(end).save(str(folder / "tokenizer.json"))
    return folder
