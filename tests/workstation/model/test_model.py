import shutil

import numpy as np
import open_clip
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from hcedge import Manifest
from hcedge.inference.towers import encode_frames, encode_windows
from hcedge_export import ModelError, load_model
from hcedge_export.model.architecture import named_architecture
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.reference import TorchBackend, best_device
from tests.towers import is_disguised

OPEN_CLIP_TOKENIZER = open_clip.SimpleTokenizer()


def assert_same_tokens(preprocessor, caption):
    window = preprocessor.windows(caption)[0]
    assert window + [0] * (77 - len(window)) == OPEN_CLIP_TOKENIZER([caption])[0].tolist()


@given(st.text(st.characters(exclude_categories=["Cn"]) | st.sampled_from(" 'st&;#1"), max_size=80))
def test_token_ids_equal_open_clips(model, caption):
    assume(not is_disguised(caption))
    assert_same_tokens(model.preprocessor(), caption)


def test_token_ids_equal_open_clips_on_real_captions(model, data):
    captions = [meme.caption for path in data.glob("*/*.jsonl") for meme in Manifest(path)]
    plain = [caption for caption in captions if not is_disguised(caption)]
    assert len(plain) > max(4000, 0.99 * len(captions))
    for caption in plain:
        assert_same_tokens(model.preprocessor(), caption)


def test_features_are_open_clips_before_its_projections(tiny, model, memes):
    clip, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tiny / 'clip'}", image_resize_mode="squash")
    prepared = model.adjusted(find_views=False).preprocessor().prepare(memes[0].image, memes[0].caption)
    towers = TorchBackend(model.backbone, None, best_device("cpu"))
    clip.eval().requires_grad_(False)
    image = clip.encode_image(transform(Image.open(memes[0].image))[None])
    text = clip.encode_text(OPEN_CLIP_TOKENIZER([memes[0].caption]))
    np.testing.assert_allclose(encode_frames(towers, prepared.pixels) @ clip.visual.proj.numpy(), image, atol=1e-5)
    np.testing.assert_allclose(encode_windows(towers, prepared.windows) @ clip.text_projection.numpy(), text, atol=1e-5)


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-16", "ViT-L-14", "ViT-L-14-336", "ViT-H-14", "ViT-bigG-14"])
def test_standard_vits_are_accepted(name):
    assert named_architecture(name).vision_cfg.width == open_clip.get_model_config(name)["vision_cfg"]["width"]


@pytest.mark.parametrize(
    ("name", "tag", "cause"),
    [
        ("RN50", None, "not a standard CLIP ViT"),
        ("ViT-B-16-SigLIP2-naflex", None, "SigLIP of fixed resolution"),
        ("nllb-clip-base-siglip", None, "not a standard CLIP ViT"),
        ("ViT-B-16-SigLIP", "openai", "no weights .openai.*webli"),
        ("coca_ViT-B-32", None, "not a standard CLIP ViT"),
        ("ViT-B-33", None, "Try .*ViT-B-32"),
        ("ViT-H-14", None, "no weights 'openai'.*laion2b"),
    ],
)
def test_other_backbones_are_refused_before_any_download(name, tag, cause):
    with pytest.raises(ModelError, match=cause):
        load_backbone(name, tag)


def test_a_damaged_model_folder_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny / "model", tmp_path / "model")
    weights = folder / "head.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    with pytest.raises(ModelError, match="not those it was trained with"):
        load_model(folder)
    weights.unlink()
    with pytest.raises(ModelError, match=r"head\.safetensors is missing"):
        load_model(folder)
