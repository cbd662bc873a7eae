import json
import logging

import pytest

from hcedge import Classifier


@pytest.mark.parametrize("kept", [["cpu-int8"], ["cpu-int8", "cpu-fp32"], ["cpu-int8", "nvidia-fp16"]])
def test_gpus_are_announced_only_for_a_bundle_that_is_made_for_them(bundle_copy, caplog, kept):
    index = json.loads((path := bundle_copy / "bundle.json").read_text())
    index["variants"] = [each for each in index["variants"] if f"{each['target']}-{each['precision']}" in kept]
    path.write_text(json.dumps(index))
    caplog.set_level(logging.INFO, "hcedge")
    Classifier(bundle_copy).close()
    assert "Running cpu-int8" in caplog.text
    assert ("Not tensorrt" in caplog.text) == ("Not cuda" in caplog.text) == ("nvidia-fp16" in kept)
