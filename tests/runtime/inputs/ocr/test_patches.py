"""Connected patches, against SciPy's."""

import numpy as np
import pytest
from scipy import ndimage

from hcedge.inputs.ocr.patches import patches


@pytest.mark.parametrize("share", [0, 0.2, 0.55, 0.7, 1])
@pytest.mark.parametrize("shape", [(40, 60), (1, 30), (30, 1)])
def test_patches_are_the_connected_components(shape, share):
    mask = np.random.default_rng(0).random(shape) < share
    labels, count = ndimage.label(mask)
    expected = [np.argwhere(labels == label)[:, ::-1].tolist() for label in range(1, count + 1)]
    assert [patch.tolist() for patch in patches(mask)] == expected
    assert [patch.tolist() for patch in patches(mask, least=3)] == [patch for patch in expected if len(patch) >= 3]
