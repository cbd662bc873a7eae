import json
import pickle
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from hcedge import Classifier, InferenceError, InputError, Limits, Match
from hcedge.bundle.index import Bundle
from hcedge.bundle.settings import Output
from hcedge.inference.decisions import Decider, bundle_identity, threshold_note, with_threshold
from hcedge.inputs.preprocessing import PreparedMeme


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_the_models_fault_and_never_benign(bundle, memes, monkeypatch, value):
    classifier = Classifier(bundle, "cpu", threads=1)
    submit = classifier.backend.submit

    def spoilt(name, batch):
        results = submit(name, batch)()
        return lambda: {"scores": results["scores"] * value} if name == "head" else results

    monkeypatch.setattr(classifier.backend, "submit", spoilt)
    with pytest.raises(InferenceError, match="no finite score"):
        classifier.predict(memes[0].image, "tea")
    (result,) = classifier.predict_many([(memes[0].image, "tea")])
    assert pickle.loads(pickle.dumps(result)).to_dict() == {"error": result.error, "code": "server_fault"}
    with pytest.raises(InputError, match="not scored"):
        _ = result.label


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["model"].update(fingerprint="0" * 64),
        lambda index: index["outputs"][0].update(threshold=0.25),
        lambda index: index["preprocessing"].update(long_captions="truncate"),
        lambda index: [variant.update(fast_resize=True) for variant in index["variants"]],
    ],
    ids=["weights", "threshold", "settings", "shortcuts"],
)
def test_the_identity_follows_all_that_decides_a_result(fp32, bundle_copy, change):
    assert (
        Classifier(bundle_copy, "cpu", "fp32").identity
        == fp32.identity
        != Classifier(bundle_copy, "cpu", "int8").identity
    )
    index = json.loads((bundle_copy / "bundle.json").read_text())
    change(index)
    (bundle_copy / "bundle.json").write_text(json.dumps(index))
    assert Classifier(bundle_copy, "cpu", "fp32").identity != fp32.identity


def test_the_identity_follows_each_graphs_checksums_and_not_the_gates_notes(fp32, bundle):
    index, replace = Bundle.read(bundle), msgspec.structs.replace
    variant = next(variant for variant in index.variants if variant.name == fp32.variant)
    assert bundle_identity(index, replace(variant, parity=replace(variant.parity, hardware="other"))) == fp32.identity
    assert bundle_identity(index, variant, limits=Limits(frames=2)) != fp32.identity
    for name, graph in variant.graphs.items():
        recalibrated = replace(graph, weights=replace(graph.weights, sha256="0" * 64))
        assert bundle_identity(index, replace(variant, graphs=variant.graphs | {name: recalibrated})) != fp32.identity


def test_a_threshold_given_at_run_time_decides_and_is_part_of_the_identity(fp32, bundle, memes, caplog):
    pair = memes[0].image, memes[0].caption
    stored = fp32.predict(*pair)
    assert (stored.model, fp32.threshold_note) == (fp32.identity, None)
    for threshold, label in [(stored.score, 1), (np.nextafter(stored.score, 1), 0)]:
        classifier = Classifier(bundle, "cpu", "fp32", threshold=threshold)
        result = classifier.predict(*pair)
        assert (result.score, result.label) == (stored.score, label)
        assert result.model == classifier.identity != fp32.identity
        assert classifier.threshold_note in caplog.text
    assert Classifier(bundle, "cpu", "fp32", threshold=fp32.outputs[0].threshold).identity == fp32.identity


def test_a_threshold_that_was_edited_in_the_bundle_is_pointed_out(bundle_copy):
    index = json.loads((bundle_copy / "bundle.json").read_text())
    index["outputs"][0]["threshold"] = 0.25
    (bundle_copy / "bundle.json").write_text(json.dumps(index))
    assert "0.25 differs from the 0.5" in Classifier(bundle_copy, "cpu").threshold_note
    assert Classifier(bundle_copy, "cpu", threshold=0.5).threshold_note is None


OUTPUTS = (Output("a"), Output("b"), Output("detail", auxiliary=True))


def test_a_number_sets_every_main_output_and_a_mapping_sets_those_that_it_names(fp32):
    assert [output.threshold for output in with_threshold(OUTPUTS, 0.8)] == [0.8, 0.8, 0.5]
    assert [output.threshold for output in with_threshold(OUTPUTS, {"b": 0.8})] == [0.5, 0.8, 0.5]
    assert "0.8 differs" in threshold_note(with_threshold(OUTPUTS, {"b": 0.8}), fp32.bundle.variants[0])
    for wrong in (80, -0.1, float("nan"), {"c": 0.5}):
        with pytest.raises(ValueError, match=r"from 0 to 1|no output"):
            with_threshold(OUTPUTS, wrong)


@pytest.mark.parametrize(
    ("match", "label", "labels"),
    [(None, 1, [0, 1, 1]), (Match("x", 0, 1.0), 0, [0, 0, 1]), (Match("x", 1, 1.0), 1, [0, 1, 1])],
)
def test_several_labels_take_their_highest_views_and_an_allowance_clears_them(match, label, labels):
    decider = Decider(OUTPUTS, "model", SimpleNamespace(match=lambda memes, features: [match]))
    scores = np.array([[0.1, 0.2, 0.9], [0.4, 0.1, 0], [0.1, 0.7, 0], [0, 0, 0]])
    (result,) = decider.decide([PreparedMeme(None, [0, 5], [[1], [2]])], [None], [scores])
    assert (result.score, result.frame, result.window, list(result.scores.values())) == (0.7, 5, 0, [0.4, 0.7, 0.9])
    assert (result.match, result.label, list(result.labels.values())) == (match, label, labels)
