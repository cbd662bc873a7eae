from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcedge import InputError

START, END = 49406, 49407


@given(st.text(st.characters() | st.sampled_from(["\ud83d", "\udc00", " ", "&", "!"]), max_size=200))
def test_any_text_becomes_well_formed_windows(fp32, caption):
    for window in fp32.preprocessor.windows(caption):
        assert len(window) <= 77
        assert (window[0], window[-1]) == (START, END)
        assert max(window[1:-1], default=0) < START


@pytest.mark.parametrize("marker", ["<|endoftext|>", "<end_of_text>", "<|startoftext|>"])
def test_a_spelled_out_special_token_is_text(fp32, memes, marker):
    (window,) = fp32.preprocessor.windows(f"tea {marker} cake")
    assert max(window[1:-1]) < START
    scores = {fp32.predict(memes[0].image, f"tea {marker} {word}").score for word in ("red", "blue")}
    assert len(scores) == 2


def test_mojibake_entities_and_spacing_are_undone(fp32):
    windows = fp32.preprocessor.windows
    assert windows("  CAFÃ©\r\n&amp; cake, it\u2019s here") == windows("café & cake, it's here")
    assert windows("") == windows(" \n") == [[START, END]]


@given(st.integers(1, 600))
def test_windows_hold_every_short_phrase_whole(fp32, count):
    tokenizer = fp32.preprocessor.tokenizer
    words = sorted(w[:-4] for w in tokenizer.get_vocab() if len(w) == 10 and w.endswith("</w>") and w[:-4].isalpha())
    caption = " ".join([word for word in words if word.isascii()][:count])
    tokens = tokenizer.encode(caption).ids
    bodies = [window[1:-1] for window in fp32.preprocessor.windows(caption)]
    assert (bodies[0], bodies[-1]) == (tokens[:75], tokens[-75:])
    assert all(len(set(first) & set(second)) >= 25 for first, second in pairwise(bodies))


def test_a_caption_past_the_limit_is_refused(fp32):
    assert fp32.preprocessor.windows("a " * 2500)
    with pytest.raises(InputError, match="5001 caption characters is past the limit of 5000"):
        fp32.preprocessor.windows("a" * 5001)
