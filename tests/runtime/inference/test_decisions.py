import json
import pickle

import numpy as np
import pytest

from hcedge import Classifier, InferenceError, InputError


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_the_models_fault_and_never_benign(bundle, memes, monkeypatch, value):
    classifier = Classifier(bundle, "cpu", threads=1)
    run = classifier.backend.run

    def spoilt(batches):
        results = dict(run(batches))
        return results | ({"head": {"scores": results["head"]["scores"] * value}} if "head" in results else {})

    monkeypatch.setattr(classifier.backend, "run", spoilt)
    with pytest.raises(InferenceError, match="no finite score"):
        classifier.predict(memes[0].image, "tea")
    (result,) = classifier.predict_many([(memes[0].image, "tea")])
    assert pickle.loads(pickle.dumps(result)).to_dict() == {"error": result.error}
    with pytest.raises(InputError, match="not scored"):
        _ = result.label


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["model"].update(fingerprint="0" * 64),
        lambda index: index["outputs"][0].update(threshold=0.25),
        lambda index: index["preprocessing"].update(long_captions="truncate"),
    ],
    ids=["weights", "threshold", "settings"],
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
