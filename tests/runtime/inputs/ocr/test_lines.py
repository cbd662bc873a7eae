"""The parts of OCR that need no network."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from hcedge.inputs.ocr import word_agreement
from hcedge.inputs.ocr.agreement import words
from hcedge.inputs.ocr.lines import LEGIBLE, Line
from hcedge.inputs.ocr.quads import Quad, reading_order
from hcedge.inputs.ocr.recognition import decode, logical_order

WORD_BOXES = [Quad.upright(x, y, x + 100, y + 40) for x, y in [(105, 38), (105, -3), (0, 36), (0, 0)]]


def test_word_boxes_are_read_along_their_line():
    assert reading_order(WORD_BOXES) == [3, 1, 2, 0]
    assert reading_order(WORD_BOXES, right_to_left=True) == [1, 3, 0, 2]


def test_repeats_merge_unless_a_blank_parts_them():
    steps = [("t", 0.9), ("t", 0.1), ("o", 0.8), ("\0", 0.1), ("o", 0.7), (" ", 0.1), ("\0", 0.1)]
    text, confidence = decode(np.array([(ord(symbol), probability) for symbol, probability in steps]))
    assert (text, confidence) == ("too", pytest.approx(0.8))


@pytest.mark.parametrize(
    ("seen", "logical"),
    [
        ("tea at 10", "tea at 10"),
        ("ريخلا حابص", "صباح الخير"),
        ("ريخلا 2024 حابص", "صباح 2024 الخير"),
        ("ok go ريخلا حابص", "صباح الخير ok go"),
        ("they say םולש to you", "they say שלום to you"),
    ],
)
def test_right_to_left_text_comes_out_in_logical_order(seen, logical):
    assert logical_order(seen) == logical


@pytest.mark.parametrize(
    ("text", "confidence", "legible"),
    [
        ("when the tea is ready", 0.9, True),
        ("今天天气很好我们喝茶", 0.9, True),
        ("K  O", 0.99, False),
        ("a" * 16, 0.4, False),
    ],
)
def test_a_legible_line_has_both_confidence_and_enough_characters(text, confidence, legible):
    assert (Line(Quad.upright(0, 0, 400, 40), text, confidence).merit >= LEGIBLE) == legible


def test_vowel_signs_stay_inside_their_word():
    assert words("चाय तैयार है, Tea_time!") == {"चाय": 1, "तैयार": 1, "है": 1, "tea": 1, "time": 1}


def test_word_agreement_is_the_f1_score_over_words():
    expected, found = np.random.default_rng(0).random((2, 6, 20)) < 0.6
    readings = ([" ".join(f"w{index}" for index in np.flatnonzero(row)) for row in side] for side in (expected, found))
    assert word_agreement(*readings) == pytest.approx(f1_score(expected, found, average="micro"))
    assert word_agreement([""], [""]) == 1
