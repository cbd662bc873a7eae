import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hcedge_export.features.extraction import Content
from hcedge_export.training.splitting import count_leaks, hold_out

MEMES = st.lists(
    st.builds(Content, st.integers(0, 40).map("i{}".format), st.sampled_from(["", *"abcdefghijklmnop"])),
    min_size=1,
    max_size=20,
)


@given(MEMES)
def test_nothing_leaks_and_order_does_not_matter(memes):
    held_out = hold_out(memes, {})
    assert count_leaks(memes, held_out) == {"image": 0, "caption": 0, "both": 0}
    assert hold_out(memes[::-1], {}).tolist() == held_out[::-1].tolist()


@given(MEMES, MEMES)
def test_memes_keep_their_side(memes, more):
    before = hold_out(memes, {}).tolist()
    assert (
        hold_out(memes + more, dict(zip((meme.key for meme in memes), before, strict=True)))[: len(memes)].tolist()
        == before
    )


def test_a_fifth_is_held_out_whatever_the_groups_size():
    for size in (1, 6):
        memes = [Content(f"i{row // size}", "" if row % 2 else f"c{row}") for row in range(6000)]
        assert 0.17 < hold_out(memes, {}).mean() < 0.23


def test_an_oversized_group_is_reported_and_trains(caplog):
    memes = [Content(f"i{row}", "same" if row < 50 else "") for row in range(200)]
    assert not hold_out(memes, {})[:50].any()
    assert "50 of 200 memes are tied" in caplog.text


def test_leaks_are_counted_by_kind():
    memes = [
        Content("a", "x"),
        Content("e", ""),
        Content("a", "x"),
        Content("a", "y"),
        Content("b", "x"),
        Content("c", ""),
    ]
    assert count_leaks(memes, np.arange(6) >= 2) == {"image": 2, "caption": 2, "both": 1}


def test_memes_that_are_all_tied_are_split_by_image(caplog):
    memes = [Content(f"i{row // 2}", f"c{row % 5}") for row in range(200)]
    leaks = count_leaks(memes, hold_out(memes, {}))
    assert (leaks["image"], leaks["caption"] > 20) == (0, True)
    assert "give --val" in caplog.text
