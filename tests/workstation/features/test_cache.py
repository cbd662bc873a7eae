import logging
import random
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from hcedge import HcedgeError
from hcedge.inputs import images
from hcedge_export import ModelError, train
from hcedge_export.features import extraction
from hcedge_export.features.cache import open_cache
from hcedge_export.model.folder import write_model
from hcedge_export.model.head import Head
from tests.tiny import write_clip


def test_damage_anywhere_in_the_file_never_gives_a_wrong_entry(tmp_path):
    entries = {f"key {row}": np.random.default_rng(row).random((2, 48), np.float32) for row in range(20)}
    with open_cache(tmp_path) as cache:
        cache.put(entries)
        cache.caption("caption", lambda: "tea " * 200)
    path, rng, noticed = tmp_path / "features.sqlite", random.Random(0), 0
    intact = path.read_bytes()
    for _ in range(150):
        start = rng.randrange(len(intact) - 4)
        path.write_bytes(intact[:start] + rng.randbytes(4) + intact[start + 4 :])
        with suppress(HcedgeError), open_cache(tmp_path) as cache:
            for key, features in entries.items():
                found = cache.get(key)
                assert found is None or np.array_equal(found, features)
            assert cache.caption("caption", lambda: "read again") in ("tea " * 200, "read again")
            noticed += bool(cache.damaged)
    assert noticed > 20


def test_damaged_and_outdated_features_are_computed_again(model, memes, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hcedge")

    def extract(find_views=True):
        caplog.clear()
        preprocessor = model.adjusted(find_views=find_views).preprocessor()
        with open_cache(tmp_path) as cache:
            (example,) = extraction.extract_features(memes[:1], model.backbone, preprocessor, cache)
        return example.features.image

    expected = extract()
    with closing(sqlite3.connect(tmp_path / "features.sqlite")) as database, database:
        for key, data in database.execute("SELECT key, data FROM entries").fetchall():
            database.execute("UPDATE entries SET data = ? WHERE key = ?", (data[:-4] + b"\xff" * 4, key))
    np.testing.assert_array_equal(extract(), expected)
    assert "2 entries of the feature cache are damaged" in caplog.text
    assert not np.allclose(extract(find_views=False), expected)
    for module, version in ((images, "DECODING_VERSION"), (extraction, "PICTURES_VERSION")):
        monkeypatch.setattr(module, version, -1)
        extract()
        assert "1 to compute" in caplog.text


def test_a_backbone_that_gives_nan_leaves_the_old_model(manifest, tmp_path):
    weights_file = write_clip(tmp_path / "clip") / "open_clip_model.safetensors"
    weights = safetensors.torch.load(weights_file.read_bytes())
    weights["visual.ln_post.bias"][0] = torch.nan
    safetensors.torch.save_file(weights, weights_file)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.json").write_text("the old model")
    with pytest.raises(ModelError, match="not finite"):
        train(manifest, tmp_path / "model", backbone=str(tmp_path / "clip"), overwrite=True)
    assert (tmp_path / "model" / "model.json").read_text() == "the old model"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_head_that_is_not_finite_is_never_written(model, tmp_path, value):
    head = Head(model.head.shape).requires_grad_(False)
    head.classifier.layers[0].weight[0, 0] = value
    with pytest.raises(ModelError, match="not finite"):
        write_model(replace(model, head=head), tmp_path)
    assert not list(tmp_path.iterdir())
