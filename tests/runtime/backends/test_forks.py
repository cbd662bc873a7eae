import os

import pytest

from hcedge import BundleError, Classifier


def test_a_forked_worker_refuses_a_bundle_that_changed_on_disk(bundle_copy, memes, monkeypatch):
    classifier = Classifier(bundle_copy, "cpu", "fp32", threads=2)
    (bundle_copy / "cpu-fp32").rename(bundle_copy / "earlier")
    (bundle_copy / "cpu-int8").rename(bundle_copy / "cpu-fp32")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(BundleError, match="changed on disk"):
        classifier.predict(memes[0].image, "tea")
