"""OpenAI's ViT-B/32. A random CLIP has none of the outliers that make INT8 hard."""

import itertools

import numpy as np
import pytest

from hcedge import Classifier, Manifest
from hcedge_export import check_parity, export, load_model, train
from tests.upstream import Upstream

pytestmark = pytest.mark.real_weights


def test_an_upstream_checkpoint_gives_transformers_scores(data, tmp_path):
    upstream = Upstream.around("ViT-B-32", dim=64)
    export(
        upstream.save(tmp_path / "model.ckpt"),
        tmp_path / "bundle",
        precisions=["fp32"],
        long_captions="truncate",
        ocr=False,
    )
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
    result = export(model, tmp_path / "bundle", data=calibration, check=check, precisions=["int8"], ocr=False)
    assert (result.problems, {attempt.float_layers for attempt in result.attempts}) == ([], {()})
    assert check_parity(tmp_path / "bundle", data / "harm-c" / "dev.jsonl", model).passed
