"""Deciding whether a frame has lettering that went unread, as opposed to patterns, signs and watermarks."""

from collections.abc import Sequence

import numpy as np

from hcedge.inputs.ocr.lines import LEGIBLE, SURE, Line
from hcedge.inputs.ocr.page import Page
from hcedge.inputs.ocr.quads import Quad, shares_inside

# A logistic regression on `_features`. It was fitted on 163 images with mostly illegible boxes: real posts
# (model-labelled), Multi3Hate's Hindi memes, alone and in screenshots, and drawn captions, watermarks and rows of
# shapes. The images that should be scored had two and a half times the weight.
_WEIGHTS = (-13.69, 27.64, 0.29, -30.83, 2.1, -8.17, -6.87)

# A watermark lies within this share of the frame from its edge, has fewer heights than this, and covers less of it.
_EDGE, _WATERMARK_LENGTH, _WATERMARK_AREA = 0.06, 12, 0.02


def has_unread_lettering(page: Page, lines: Sequence[Line]) -> bool:
    """Whether most of the lettering of the frame, or of a picture inside it, is illegible and looks like a caption."""
    if not (boxes := [line.box for line in lines if line.is_unread]):
        return False
    regions = [page.whole, *(Quad.upright(*box) for box in page.frame.pictures)]
    # Large top and bottom text marks out a meme's picture, even where no edge does.
    usual = sorted(line.box.height for line in lines)[len(lines) // 2]
    if boxes := [box for box in boxes if box.height > usual]:
        between = page.around(np.concatenate([box.corners for box in boxes]))
        regions += [between] if between.area > 2 * sum(box.area for box in boxes) else []
    for shares in shares_inside([line.box for line in lines], regions).T:
        inside = [line for line, share in zip(lines, shares, strict=True) if share > 0.5]
        unread = [line for line in inside if line.is_unread]
        read = sum(line.box.width * min(line.merit / SURE, 1) for line in inside if line.merit >= LEGIBLE)
        if sum(line.box.width for line in unread) > read and np.dot(_features(unread, page), _WEIGHTS) > 0:
            return True
    return False


def _features(lines: Sequence[Line], page: Page) -> list[float]:
    certainty, width, height = np.array([(line.box.certainty, line.box.width, line.box.height) for line in lines]).T
    length, area = (width / height).sum(), width @ height / page.whole.area
    places = np.array([line.box.corners for line in lines]) / page.image.size
    at_the_edge = (np.minimum(places, 1 - places).min(axis=(1, 2)) < _EDGE).all()
    # Blurred type in a known script gives more letters than another script does. Lookalike letters give many too, so
    # the count is capped, and cannot outweigh the rest.
    letters = min(sum(line.confidence * len(line.text) for line in lines) / length, 0.6)
    return [
        1,
        np.average(certainty, weights=width * height),
        np.log(length),
        np.average(height, weights=width) / page.whole.area**0.5,
        np.log(area),
        at_the_edge and length < _WATERMARK_LENGTH and area < _WATERMARK_AREA,
        letters,
    ]
