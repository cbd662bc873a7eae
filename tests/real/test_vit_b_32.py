"""OpenAI's ViT-B/32. A random CLIP has none of the outliers that make INT8 hard."""

import itertools

import numpy as np
import pytest
import torch

from hcedge import Classifier, Manifest
from hcedge_export import check_parity, export, load_model, train
from hcedge_export.model.backbone import load_backbone
from tests.upstream import Upstream

pytestmark = pytest.mark.real_weights


def transformers_names(weights):
    """open_clip's weights under upstream's names, written out apart from the importer's own table."""
    renames = [
        ("visual.transformer.resblocks", "image_encoder.encoder.layers"),
        ("transformer.resblocks", "text_encoder.encoder.layers"),
        ("visual.class_embedding", "image_encoder.embeddings.class_embedding"),
        ("visual.conv1", "image_encoder.embeddings.patch_embedding"),
        ("visual.positional_embedding", "image_encoder.embeddings.position_embedding.weight"),
        ("positional_embedding", "text_encoder.embeddings.position_embedding.weight"),
        ("token_embedding", "text_encoder.embeddings.token_embedding"),
        ("visual.ln_pre", "image_encoder.pre_layrnorm"),
        ("visual.ln_post", "image_encoder.post_layernorm"),
        ("ln_final", "text_encoder.final_layer_norm"),
        *((".ln_", ".layer_norm"), (".attn.", ".self_attn."), ("c_fc", "fc1"), ("c_proj", "fc2")),
    ]
    for name, weight in weights.items():
        for old, new in renames:
            name = name.replace(old, new)
        if "in_proj_" in name:
            yield from zip((name.replace("in_proj_", f"{x}_proj.") for x in "qkv"), weight.chunk(3), strict=True)
        else:
            yield name, weight


def test_an_upstream_checkpoint_gives_transformers_scores(data, tmp_path):
    def shape(width):
        return {
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_hidden_layers": 12,
            "num_attention_heads": width // 64,
        }

    upstream = Upstream(dim=64, vision=shape(768) | {"image_size": 224, "patch_size": 32}, text=shape(512))
    weights = dict(transformers_names(load_backbone("ViT-B-32").clip.state_dict()))
    upstream.load_state_dict(upstream.state_dict() | weights)
    torch.nn.init.normal_(upstream.output.weight)
    export(upstream.save(tmp_path / "model.ckpt"), tmp_path / "bundle", precisions=["fp32"], long_captions="truncate")
    memes = list(Manifest(data / "harm-c" / "dev.jsonl"))[:48]
    results = Classifier(tmp_path / "bundle").predict_many((meme.image, meme.caption) for meme in memes)
    expected = upstream.scores(memes)
    assert np.ptp(expected) > 0.3
    assert [result.score for result in results] == pytest.approx(expected, abs=1e-4)


def test_int8_passes_the_gate_on_real_memes_with_no_layer_in_float(data, write_manifest, tmp_path):
    memes = list(itertools.islice(Manifest(data / "harm-c" / "train.jsonl"), 0, None, 5))
    train(write_manifest(memes[120:]), tmp_path / "model", backbone="ViT-B-32", dim=256)
    model = load_model(tmp_path / "model")
    assert model.backbone.spec.architecture.quick_gelu
    calibration, check = write_manifest(memes[-64:], "data.jsonl"), write_manifest(memes[:120], "check.jsonl")
    result = export(model, tmp_path / "bundle", data=calibration, check=check, precisions=["int8"])
    assert (result.problems, {outcome.float_layers for outcome in result.outcomes}) == ([], {()})
    assert check_parity(tmp_path / "bundle", data / "harm-c" / "dev.jsonl", model).passed
