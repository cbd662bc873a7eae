import numpy as np
import pytest
from PIL import Image

from hcedge.inputs.resizing import squash

SIZES = [(1, 1), (2, 3), (1, 900), (112, 112), (224, 224), (225, 223), (320, 180), (1500, 900), (9000, 130), (3, 65000)]


def blocks(size):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(size, 0)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_the_fast_resize_stays_close_to_pillow(size):
    expected = np.asarray(blocks(size).resize((224, 224), Image.Resampling.BICUBIC))
    assert np.array_equal(squash(blocks(size), 224), expected)
    assert np.abs(squash(blocks(size), 224, fast=True) - expected.astype(int)).mean() < 0.3


def test_only_a_large_frame_takes_the_fast_path():
    assert np.array_equal(squash(blocks((320, 600)), 224, fast=True), squash(blocks((320, 600)), 224))
    assert not np.array_equal(squash(blocks((720, 600)), 224, fast=True), squash(blocks((720, 600)), 224))
