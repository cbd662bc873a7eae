import argparse
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from hcedge import Classifier, evaluate
from hcedge_export import Assumptions, ModelError, export, load_model
from tests.upstream import Upstream

GELU = {"hidden_act": "gelu"}


@pytest.mark.parametrize(
    ("layout", "assumptions"),
    [
        ({}, {}),
        ({"maps": 2, "layers": 3}, {}),
        ({"pretrained_map": True, "layers": 0}, {}),
        ({"fusion": "cross"}, {"fusion": "cross"}),
        ({"fusion": "cross_nd"}, {"fusion": "cross_nd"}),
        ({"fusion": "cross_nd", "layers": 0}, {"fusion": "cross_nd"}),
        ({"fusion": "concat"}, {}),
        ({"fusion": "cmaf", "layers": 2}, {}),
        ({"fusion": "align_concat"}, {}),
        ({"vision": GELU | {"num_attention_heads": 4}, "text": GELU}, {"activation": "gelu", "image_heads": 4}),
    ],
    ids=str,
)
def test_a_bundle_gives_upstreams_scores(tmp_path, memes, layout, assumptions):
    upstream = Upstream(**layout)
    rows = [*memes[:8], replace(memes[8], caption="tea, cake! " * 40), replace(memes[9], caption="")]
    export(
        upstream.save(tmp_path / "model.ckpt"),
        tmp_path / "bundle",
        targets=["cpu"],
        long_captions="truncate",
        assumptions=Assumptions(**assumptions),
    )
    results = Classifier(tmp_path / "bundle").predict_many((meme.image, meme.caption) for meme in rows)
    expected = upstream.scores(rows)
    assert np.ptp(expected) > 0.003
    assert [result.score for result in results] == pytest.approx(expected, abs=1e-5)
    model = load_model(tmp_path / "model.ckpt", Assumptions(**assumptions)).adjusted(long_captions="truncate")
    results = model.reference().predict_many((meme.image, meme.caption) for meme in rows)
    assert [result.score for result in results] == pytest.approx(expected, abs=1e-5)


def test_further_outputs_come_with_their_names(tmp_path, memes):
    fine, many = Upstream(outputs=15), Upstream(outputs=22)
    pair = memes[0].image, memes[0].caption
    result = load_model(fine.save(tmp_path / "fine.ckpt")).reference().predict(*pair)
    assert (len(result.scores), result.score) == (13, result.scores["hateful"])
    for name, layer in (("hateful", "output"), ("pc.race", "output_pc4"), ("attack.mocking", "output_attack7")):
        assert result.scores[name] == pytest.approx(fine.scores(memes[:1], layer)[0], abs=1e-5)
    result = load_model(many.save(tmp_path / "many.ckpt")).reference().predict(*pair)
    assert result.scores["Smears"] == pytest.approx(many.scores(memes[:1], column=2)[0], abs=1e-5)
    assert result.score == max(result.scores.values())


def test_a_checkpoint_with_no_image_encoder_is_refused(tmp_path):
    upstream = Upstream()
    del upstream.image_encoder, upstream.image_map
    with pytest.raises(ModelError, match="no image encoder"):
        load_model(upstream.save(tmp_path / "model.ckpt"))


def test_assumptions_are_printed_and_recorded(cli, tmp_path):
    extras = {
        "text_encoder.embeddings.position_ids": torch.arange(77)[None],
        "pre_output_image.1.weight": torch.ones(12, 12),
        "output_super.bias": torch.ones(1),
    }
    result = cli("export", Upstream().save(tmp_path / "model.ckpt", **extras), "-o", tmp_path / "bundle")
    index = json.loads((tmp_path / "bundle" / "bundle.json").read_text())
    for text in (result.stderr, str(index["model"]["notes"]), (tmp_path / "bundle" / "README.md").read_text()):
        assert "Assumed: the activation is quick_gelu (--activation)" in text
        assert "Assumed: caption mode none" in text
        assert "output_super, pre_output_image" in text
    assert "At threshold 0.5 the model flags" in result.stderr
    assert {variant["checked_on"] for variant in index["variants"]} == {"generated probes"}
    assert "int8" not in {variant["precision"] for variant in index["variants"]}


@pytest.mark.parametrize(
    ("layout", "extras", "assumptions", "cause"),
    [
        ({"fusion": "cross"}, {}, {}, "--fusion cross or cross_nd"),
        ({}, {}, {"fusion": "cross"}, "cannot be --fusion cross"),
        ({}, {"adapter.weight": torch.ones(2)}, {}, "does not know.*adapter.weight"),
        ({}, {"image_map.1.weight": torch.ones(12)}, {}, "does not know.*image_map.1.weight"),
        ({}, {"output.bias": torch.tensor([torch.nan])}, {}, "output.bias holds NaN"),
        ({}, {"output.weight": torch.ones(1, 5)}, {}, "do not fit"),
        ({}, {"text_encoder.embeddings.word_embeddings.weight": torch.ones(2)}, {}, "not CLIP's"),
        ({}, {}, {"caption_mode": "parallel_max"}, "second caption"),
        ({"text": {"hidden_size": 40}}, {}, {}, "--text-heads"),
    ],
)
def test_what_cannot_be_settled_is_refused(tmp_path, layout, extras, assumptions, cause):
    with pytest.raises(ModelError, match=cause):
        load_model(Upstream(**layout).save(tmp_path / "model.ckpt", **extras), Assumptions(**assumptions))


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": {}, "hyper_parameters": argparse.Namespace(callbacks=Payload())}, tmp_path / "model.ckpt")
    with pytest.raises(ModelError, match="could run code"):
        load_model(tmp_path / "model.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_compiled_model_with_its_arguments_is_read(tmp_path, memes):
    upstream = Upstream()
    weights = {
        "_orig_mod." + name.replace("_encoder.", "_encoder._orig_mod."): weight
        for name, weight in upstream.state_dict().items()
    }
    arguments = argparse.Namespace(lr=1e-4, gpus=[0], data=tmp_path)
    torch.save({"state_dict": weights, "hyper_parameters": {"args": arguments}}, tmp_path / "model.ckpt")
    result = load_model(tmp_path / "model.ckpt").reference().predict(memes[0].image, memes[0].caption)
    assert result.score == pytest.approx(upstream.scores(memes[:1])[0], abs=1e-5)


def test_upstreams_own_resize_and_entities_are_followed(tmp_path, memes):
    upstream = Upstream()
    reference = load_model(upstream.save(tmp_path / "model.ckpt"), Assumptions(image_size=7)).reference()
    scores = [reference.predict(meme.image, meme.caption).score for meme in memes[:4]]
    assert scores == pytest.approx(upstream.scores(memes[:4], image_size=7), abs=1e-5)
    assert scores != pytest.approx(upstream.scores(memes[:4]), abs=1e-4)
    windows = reference.preprocessor.windows
    assert windows("tea&not cake") == windows("tea & not cake")
    assert windows("tea &amp; cake") == windows("tea & cake")


def test_a_cut_off_checkpoint_is_refused(tmp_path):
    path = Upstream().save(tmp_path / "model.ckpt")
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(ModelError, match="not a whole PyTorch checkpoint"):
        load_model(path)


@pytest.mark.parametrize(("bias", "rate"), [(-9.0, "0.0%"), (9.0, "100.0%")])
def test_a_model_that_flags_nothing_or_everything_needs_a_threshold(cli, tmp_path, manifest, bias, rate):
    checkpoint = Upstream().save(tmp_path / "model.ckpt", **{"output.bias": torch.tensor([bias])})
    command = ("export", checkpoint, "-o", tmp_path / "bundle", "--check", manifest.path, "--precision", "fp32")
    message = cli(*command, status=2).stderr
    assert f"flags {rate}" in message
    assert "--threshold" in message
    assert list(tmp_path.iterdir()) == [checkpoint]
    cli(*command, "--threshold", "0.25")
    assert Classifier(tmp_path / "bundle").outputs[0].threshold == 0.25
    cli(*command, "--threshold", "fpr=0.2", "--overwrite")
    counts = evaluate(Classifier(tmp_path / "bundle"), manifest).confusion
    assert counts.true_positives > 0 and counts.false_positives <= 12
