"""SigLIP, on a tiny random model. open_clip's own forward pass, cleaning and preprocessing are the reference."""

import json
import shutil
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from hcedge import Classifier
from hcedge.bundle.index import Bundle
from hcedge.inference.towers import encode
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export import ModelError, export, load_model, train
from hcedge_export.bundling.selection import load_sample
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect, NvidiaDialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.architecture import named_architecture, read_architecture
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.reference import TorchBackend, default_preprocessing
from hcedge_export.quantize.calibration import quantize_tower
from hcedge_export.quantize.rotation import rotate
from hcedge_export.towers.description import describe_towers
from hcedge_export.towers.forward import run_tower
from tests.tiny_siglip import CONTEXT, END, PAD, byte_tokenizer, write_siglip
from tests.towers import graph_features, is_disguised, saved_features

CPU = torch.device("cpu")


def preprocessor_for(backbone):
    return Preprocessor(default_preprocessing(backbone), backbone.tokenizer)


def open_clip_ids(captions, tokenizer, padding):
    """What open_clip's HFTokenizer does, which itself needs files from the hub."""
    tokenizer.enable_truncation(CONTEXT)
    tokenizer.enable_padding(length=CONTEXT, pad_id=padding)
    return [tokenizer.encode(open_clip.tokenizer.get_clean_fn("canonicalize")(caption)).ids for caption in captions]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_siglip(tmp_path_factory.mktemp("siglip") / "backbone")


@pytest.fixture(scope="module")
def preprocessor(folder):
    return preprocessor_for(load_backbone(str(folder)))


@pytest.fixture(scope="module")
def trained(folder, training_manifest):
    """Trained from a copy that is then deleted, so the model folder must hold the towers and the tokenizer."""
    copy, model = shutil.copytree(folder, folder.with_name("copy")), folder.with_name("model")
    train(training_manifest, model, backbone=str(copy), dim=16, cache=folder.with_name("cache"))
    shutil.rmtree(copy)
    return model


@pytest.fixture(scope="module")
def exported(trained, training_manifest, manifest):
    return export(trained, trained.with_name("bundle"), data=training_manifest, check=manifest, ocr=False)


@given(st.text(st.characters(exclude_categories=["Cn"]) | st.sampled_from(" _-Σ<>&;#'"), max_size=30))
def test_token_ids_equal_open_clips(preprocessor, caption):
    assume(not is_disguised(caption))
    assert preprocessor.windows(caption)[:1] == open_clip_ids([caption], byte_tokenizer(), PAD)


def test_a_caption_cannot_spell_a_special_token(preprocessor):
    assert preprocessor.windows("tea <eos> &lt;pad&gt; cake") == preprocessor.windows("tea eos pad cake")


def test_a_long_caption_is_covered_by_whole_windows(preprocessor):
    caption = "".join(chr(ord("a") + (index * index) % 26) for index in range(100))
    ids, windows = byte_tokenizer().encode(caption, add_special_tokens=False).ids, preprocessor.windows(caption)
    assert {(len(window), window[-1]) for window in windows} == {(CONTEXT, END)}
    assert (windows[0][:-1], windows[-1][:-1]) == (ids[: CONTEXT - 1], ids[1 - CONTEXT :])


@pytest.mark.parametrize(
    ("name", "size", "end", "padding"),
    [
        ("ViT-B-16-SigLIP2", 32, "<eos>", PAD),
        ("ViT-B-32-SigLIP2-256", 32, "<eos>", PAD),
        ("ViT-B-16-SigLIP", 36, "</s>", END),
    ],
    ids=["tanh GELU for text", "tanh GELU for both", "padded with the end token, and pixels left over"],
)
def test_every_form_of_the_towers_gives_open_clips_features(name, size, end, padding, memes, tmp_path):
    folder = write_siglip(tmp_path / "backbone", name, size, end)
    clip, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", image_resize_mode="squash")
    clip.eval().requires_grad_(False).text.text_projection = None
    images = torch.stack([transform(Image.open(meme.image)) for meme in memes[:6]])
    ids = torch.tensor(open_clip_ids([meme.caption for meme in memes[:6]], byte_tokenizer(end), padding))
    expected = clip.encode_image(images), clip.encode_text(ids)

    backbone = load_backbone(str(folder))
    sample = load_sample(memes[:6], preprocessor_for(backbone), [])
    reference = encode(TorchBackend(backbone, None, CPU), sample.pixels, sample.windows)
    for tower, in_torch, features in zip(describe_towers(backbone), reference, expected, strict=True):
        np.testing.assert_allclose(in_torch, features, atol=2e-5)
        for form in (tower, rotate(tower)):
            np.testing.assert_allclose(run_tower(form, sample, CPU), features, atol=2e-5)
            for in_graph in graph_features(backbone, form, sample, tmp_path):
                np.testing.assert_allclose(in_graph, features, atol=2e-5)


def test_every_variant_passes_the_gate(exported, trained, memes):
    variants = Bundle.read(exported.bundle).variants
    assert {variant.name for variant in variants} == {"cpu-fp32", "cpu-int8", "nvidia-fp16", "nvidia-int8"}
    pairs = [(memes[0].image, caption) for caption in ("", "ein rotes Quadrat!", "लाल वर्ग", "a long caption " * 9)]
    expected = [result.score for result in load_model(trained).reference().predict_many(pairs)]
    assert np.ptp(expected) > 0.01
    with Classifier(exported.bundle, "cpu", "fp32") as classifier:
        assert [result.score for result in classifier.predict_many(pairs)] == pytest.approx(expected, abs=1e-4)


def test_why_gives_the_references_score_without_each_word(cli, exported, trained, memes):
    result = cli("why", exported.bundle, memes[0].image, "--text", "red square", "--precision", "fp32", "--json")
    reasons, reference = json.loads(result.stdout), load_model(trained).reference()
    expected = {
        word: reference.predict(memes[0].image, rest).score for word, rest in (("red", "square"), ("square", "red"))
    }
    assert {word["text"]: word["score_without"] for word in reasons["words"]} == pytest.approx(expected, abs=1e-4)
    assert len(reasons["regions"]) == 16


def test_the_real_builder_builds_its_engines(cli, exported, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path))
    cli("build", exported.bundle)
    assert sorted(plan.name.partition("-")[0] for plan in tmp_path.rglob("*.engine")) == [
        "head",
        *["image"] * 2,
        *["text"] * 2,
    ]


def test_a_model_folder_with_another_vocabulary_is_refused(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "model") / "tokenizer.json"
    document = json.loads(path.read_text("utf-8"))
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(document), "utf-8")
    with pytest.raises(ModelError, match="not those it was trained with"):
        load_model(path.parent)
    path.unlink()
    with pytest.raises(ModelError, match=r"cannot load tokenizer\.json"):
        load_model(path.parent)


def test_a_tokenizer_that_is_not_siglips_is_refused(tmp_path):
    with pytest.raises(ModelError, match="not SigLIP's"):
        default_preprocessing(load_backbone(str(write_siglip(tmp_path / "backbone", end="[SEP]"))))


@pytest.mark.parametrize(
    ("name", "size", "width", "multilingual"),
    [
        ("ViT-B-16-SigLIP-512", 512, 768, False),
        ("ViT-L-16-SigLIP2-256", 256, 1024, True),
        ("ViT-SO400M-14-SigLIP-384", 384, 1152, False),
        ("ViT-SO400M-16-SigLIP-i18n-256", 256, 1152, True),
        ("ViT-gopt-16-SigLIP2-384", 384, 1536, True),
        ("ViT-L-14", 224, 1024, False),
    ],
)
def test_published_architectures_are_read_without_their_weights(name, size, width, multilingual):
    found = named_architecture(name)
    assert (found.vision_cfg.image_size, found.vision_cfg.width, found.multilingual) == (size, width, multilingual)


@pytest.mark.parametrize(
    ("tower", "change"),
    [
        ("vision_cfg", {"timm_pool": "avg"}),
        ("vision_cfg", {"timm_model_kwargs": {"qk_norm": 1}}),
        ("vision_cfg", {"timm_model_name": "vit_absent_patch16_siglip_224"}),
        ("text_cfg", {"no_causal_mask": False}),
        ("text_cfg", {"use_pad_mask": True}),
        ("text_cfg", {"tokenizer_kwargs": {"clean": "lower"}}),
    ],
)
def test_an_option_that_would_change_the_features_is_refused(tower, change):
    config = open_clip.get_model_config("ViT-B-16-SigLIP2")
    config[tower] |= change
    with pytest.raises(ModelError, match="SigLIP of fixed resolution"):
        read_architecture("changed", config)


@pytest.mark.parametrize("dialect", [CpuDialect, NvidiaDialect])
def test_a_neuron_that_calibration_never_heard_is_not_clipped(folder, preprocessor, memes, dialect, tmp_path):
    """As when a neuron answers to a script that no calibration meme has. Here its bias is raised after calibration."""
    backbone, sample = load_backbone(str(folder)), load_sample(memes[:16], preprocessor, [])
    (tower,) = quantize_tower(describe_towers(backbone)[0], sample, [63], CPU)
    *others, last = tower.blocks
    boost = 3 * last.mlp_output.largest_input / last.hidden_gain * (torch.arange(len(last.hidden_gain)) < 4)
    loud = replace(last.mlp_input, bias=last.mlp_input.bias + boost, code_bias=last.mlp_input.code_bias + boost)
    tower = replace(tower, blocks=(*others, replace(last, mlp_input=loud)))
    exact = run_tower(tower.with_float(dict(tower.layers())), sample, CPU).numpy()
    rescaled, clipped = (
        saved_features(backbone, form, sample, save_graph(tower_graph(form, dialect), tmp_path / f"{index}.onnx"))
        for index, form in enumerate((tower, replace(tower, rescales_loud_tokens=False)))
    )
    assert np.linalg.norm(rescaled - exact) < 0.2 * np.linalg.norm(clipped - exact)
    assert np.median(np.abs(rescaled - run_tower(tower, sample, CPU).numpy())) < 1e-3
