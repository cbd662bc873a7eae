"""What a bundle gives a port: a tokenizer that works by itself, checks for each step, and its model card."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn import metrics
from tokenizers import AddedToken, Tokenizer

from hcedge import BundleError
from hcedge.bundle.index import Bundle
from hcedge.bundle.settings import Preprocessing
from hcedge.inputs.tokens import caption_windows
from hcedge_export import export
from hcedge_export.bundling.port_tokenizer import port_tokenizer
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.model.reference import Model, default_preprocessing
from hcedge_export.model.tokenizer import clip_tokenizer, siglip_tokenization
from tests.tiny_siglip import CONTEXT, byte_tokenizer, write_siglip

PORT = Path(__file__).parents[2] / "port.py"
WORDS = (
    *("Tea", "IT'S", "it\u2019s", "\u201cso\u201d", "3:00", "a_b", "--", "!", "&amp;", "&#39;", "&nbsp;", "pad"),
    *("CAF\u00c9", "cafe\u0301", "\u0130", "\ufb01ne", "\uff34\uff25\uff21\uff01", "\uff76\uff9e", "今天\uff0c", "चाय"),
    *("\U0001d413\U0001d41e\U0001d41a", "te\u200ba", "t\u0336e\u0336a", "😂", "\u2764\ufe0f", "👩\u200d🍳", "\x00"),
    *("<eos>", "<pad>", "</s>", "<|endoftext|>", "\u2581\u2581"),
)
PARTS = st.tuples(st.sampled_from(WORDS), st.sampled_from((" ", "  ", "\n", "\r\n", "\t", "\u3000", " \xa0")))
CAPTIONS = st.lists(PARTS.map("".join), max_size=40).map("".join)


def siglip_like():
    """As in the published vocabularies, some added tokens are matched before normalising and some after."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<pad>", normalized=True)])
    return tokenizer, Preprocessing(32, CONTEXT, tokenization=siglip_tokenization(tokenizer))


@pytest.fixture(scope="module", params=["clip", "upstream", "siglip"])
def tokenizers(request):
    """The backbone's tokenizer, the model's settings, and the two files."""
    settings = Preprocessing(32, 77, unescape_html=request.param == "clip")
    plain, settings = siglip_like() if request.param == "siglip" else (clip_tokenizer(), settings)
    whole, overrides = port_tokenizer(plain, settings)
    return plain, settings, Tokenizer.from_buffer(whole), json.loads(whole) | json.loads(overrides)


@given(CAPTIONS)
def test_the_file_alone_gives_the_first_window(tokenizers, caption):
    plain, settings, alone, _ = tokenizers
    if "&" in caption and "<" in caption and not settings.unescape_html:
        caption = caption.replace("<", "")  # ftfy then takes the caption for HTML, and leaves its entities.
    for text in (caption, "\u039f\u0394\u039f\u03a3 \u03a3"):  # A final sigma, and one that is not.
        assert alone.encode(text).ids == caption_windows(text, plain, settings)[0]


def test_the_overrides_give_back_the_backbones_own_tokenizer(tokenizers):
    plain, _, _, restored = tokenizers
    assert Tokenizer.from_str(json.dumps(restored)).to_str() == plain.to_str()


def test_the_runtime_loads_the_backbones_own_tokenizer(bundle):
    assert Tokenizer.from_file(str(bundle / "tokenizer.json")).encode("A").ids == [49406, 320, 49407]
    assert Bundle.read(bundle).load_tokenizer(bundle).to_str() == clip_tokenizer().to_str()


@pytest.fixture
def port(monkeypatch):
    def run(bundle, variant):
        monkeypatch.setattr(sys, "argv", [PORT, str(bundle), variant])
        return runpy.run_path(str(PORT))["checks"]["cases"]

    return run


@pytest.mark.parametrize("variant", ["cpu-fp32", "cpu-int8", "nvidia-fp16"])
def test_a_port_of_40_lines_passes(port, bundle, variant):
    assert [len(case["windows"]) > 2 for case in port(bundle, variant)] == [False, False, True, False]
    assert (len(PORT.read_text().splitlines()) <= 40, "hcedge" in PORT.read_text()) == (True, False)


def test_the_port_passes_with_siglip_and_a_first_resize(port, tmp_path):
    backbone = load_backbone(str(write_siglip(tmp_path / "backbone")))
    settings = msgspec.structs.replace(default_preprocessing(backbone), first_size=48)
    model = Model(backbone, Head(HeadShape("align", (64, 8), (48, 8), (8,))).eval(), settings)
    export(model, tmp_path / "bundle", targets=["cpu"], precisions=["fp32"], threshold=0.5)
    cases = port(tmp_path / "bundle", "cpu-fp32")
    assert {len(window["token_ids"]) for case in cases for window in case["windows"]} == {CONTEXT}
    assert "It was not measured" in ModelCard.load(tmp_path / "bundle" / "README.md").text


@pytest.mark.parametrize(
    ("owner", "name", "mistake"),
    [
        (ImageOps, "exif_transpose", lambda real: lambda image: image),
        (Image, "alpha_composite", lambda real: lambda ground, image: image),
        (Image.Image, "resize", lambda real: lambda image, size, _: real(image, size, Image.Resampling.BILINEAR)),
    ],
)
def test_the_checks_catch_the_usual_mistakes(port, bundle, monkeypatch, owner, name, mistake):
    monkeypatch.setattr(owner, name, mistake(getattr(owner, name)))
    with pytest.raises(AssertionError, match=r"^$"):  # Only the check of the pixels has no message.
        port(bundle, "cpu-int8")


def test_hcedge_itself_gives_the_expected_scores(fp32, bundle):
    """So the search for pictures finds nothing in these files, and a port that has none is right on them."""
    assert fp32.bundle.preprocessing.find_views
    for case in json.loads((bundle / "checks/checks.json").read_bytes())["cases"]:
        meme = fp32.preprocessor.prepare(bundle / "checks" / case["image"], case["caption"])
        assert meme.pixels.tobytes() == (bundle / "checks" / case["pixels"]).read_bytes()
        assert fp32.predict(bundle / "checks" / case["image"], case["caption"]).score == pytest.approx(
            case["score"], abs=1e-4
        )


def test_the_checksums_cover_the_checks(bundle_copy):
    index = Bundle.read(bundle_copy)
    assert {bundle_copy / file.path for file in index.checks} == set((bundle_copy / "checks").iterdir())
    shutil.copy(bundle_copy / "checks/sideways.rgb", bundle_copy / "checks/photo.rgb")
    with pytest.raises(BundleError, match=r"photo\.rgb is damaged"):
        index.verify(bundle_copy)


def test_the_card_gives_the_hub_the_accuracy_and_the_share_that_it_holds_at(bundle, memes, reference_scores):
    card, truth = ModelCard.load(bundle / "README.md"), [int(meme.label) for meme in memes]
    flagged = [score >= Bundle.read(bundle).outputs[0].threshold for score in reference_scores]
    expected = {
        "roc_auc": metrics.roc_auc_score(truth, reference_scores),
        "accuracy": metrics.accuracy_score(truth, flagged),
    }
    assert {found.metric_type: found.metric_value for found in card.data.eval_results} == pytest.approx(
        expected, abs=1e-4
    )
    assert (card.data.library_name, card.data.eval_results[0].dataset_name) == (
        "hcedge",
        "120 labelled memes, of which 50.0% are hateful",
    )
    live = metrics.precision_score(truth, flagged, sample_weight=[1 if label else 99 for label in truth])
    assert re.search(rf"\| precision \| {live:.1%} \(.*\) \| 1%, as in live traffic", card.text)
