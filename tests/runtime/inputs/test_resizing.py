import numpy as np
import pic_scale
import pytest
from PIL import Image

from hcedge.inputs import resizing
from hcedge.inputs.resizing import squash

FAST = [(448, 448), (449, 673), (720, 600), (1500, 900), (4032, 3024), (10_752, 448), (448, 10_752)]
EXACT = [(1, 1), (1, 900), (224, 224), (447, 900), (10_753, 448), (3, 65_000)]


def blocks(size):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(23, 23, 3), dtype=np.uint8)).resize(size, 0)


def pillows(size):
    return np.asarray(blocks(size).resize((224, 224), Image.Resampling.BICUBIC), int)


@pytest.mark.parametrize("size", FAST, ids=str)
def test_the_fast_resize_is_used_and_stays_close_to_pillow(size):
    assert np.array_equal(squash(blocks(size), 224), expected := pillows(size))
    assert 0 < np.abs(squash(blocks(size), 224, fast=True) - expected).mean() < 0.3


@pytest.mark.parametrize("size", EXACT, ids=str)
def test_other_sizes_get_pillows_pixels(size):
    assert np.array_equal(squash(blocks(size), 224, fast=True), pillows(size))


def test_a_release_of_pic_scale_with_another_filter_is_noticed_and_not_used(monkeypatch, caplog):
    resize = pic_scale.resize
    monkeypatch.setattr(pic_scale, "resize", lambda image, size, _: resize(image, size, pic_scale.Resampling.LANCZOS))
    monkeypatch.setattr(resizing, "_is_faithful", resizing._is_faithful.__wrapped__)
    assert np.array_equal(squash(blocks((720, 600)), 224, fast=True), pillows((720, 600)))
    assert "pic-scale" in caplog.text
