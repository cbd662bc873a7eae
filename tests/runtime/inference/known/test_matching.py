"""Which uploads a block or an allowance applies to."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hcedge.evaluation.edits import EDITS
from hcedge.inference.known import decide, matching
from tests.runtime.inference.known.drawn import CAPTION, found, meme, query, remember, saved, scene, written


def card(text):
    return written(Image.new("RGB", (400, 300), "white"), text, (20, 40), ink="black", rim=None)


@pytest.mark.parametrize(
    ("edit", "lettering"),
    [
        ("shrunk", "whenthe kett1e is on andthe biscuils have all gone"),
        ("shrunk", None),
        ("crop_10", "the biscuits have all"),
        ("watermark", f"{CAPTION} @daily_pictures"),
        ("grey", CAPTION),
    ],
)
def test_a_block_follows_a_meme_through_edits(known, edit, lettering):
    remember(known, 1, "tea", meme(0))
    assert found(known, EDITS[edit](meme(0)), lettering) == "tea"
    assert found(known, EDITS[edit](meme(1)), lettering) is None


@pytest.mark.parametrize(
    ("lettering", "cosine", "applies"),
    [("the biscuits have", 0.5, True), ("the biscuits have", 0.2, False), ("jam", 0.5, False)],
)
def test_words_bring_up_a_crop_that_the_towers_find_unlike_the_meme(lettering, cosine, applies):
    entry, copy = decide(query(meme(0)), 1), query(EDITS["crop_10"](meme(0)), lettering)
    assert matching.applies(*entry, copy, np.full((1, 1), cosine), is_likely=False) == applies


def test_ocr_may_mix_a_watermark_in_a_corner_into_the_words_but_not_one_in_the_middle(known):
    remember(known, 1, "tea", meme(0))
    mixed = CAPTION.replace("have", "@daily have")
    assert [found(known, written(meme(0), "@daily", place), mixed) for place in [(310, 268), (160, 150)]] == [
        "tea",
        None,
    ]


def test_a_block_holds_when_turned_or_mirrored_whatever_the_towers_and_ocr_make_of_that(known):
    for seed in range(6):
        remember(known, 1, seed, meme(seed))
    for turn in Image.Transpose:
        assert found(known, meme(3).transpose(turn), "ltteh ariw bno ellsk", features=1) == "3"


@pytest.mark.parametrize("lettering", [CAPTION, None])
@pytest.mark.parametrize("remembered_with", [None, CAPTION])
def test_a_block_holds_for_the_same_picture_whatever_text_comes_with_it(known, lettering, remembered_with):
    remember(known, 1, "tea", saved(meme(0)), lettering, remembered_with)
    for file in (saved(meme(0)), saved(meme(0), "JPEG")):
        assert [found(known, file, lettering, sent) for sent in (None, "", "look at this")] == ["tea"] * 3


def test_a_block_with_words_that_are_not_in_the_picture_needs_those_words(known):
    file = saved(scene(0))
    remember(known, 1, "tea", file, "", "this one is red")
    assert [found(known, file, "", sent) for sent in (None, "this one is green", "this one is not red")] == [None] * 3
    assert found(known, saved(scene(0), "JPEG"), "", "THIS one is r\u200bed!") == "tea"
    assert found(known, file, "", further=("this one is red",)) == "tea"
    assert found(known, scene(1), "", "this one is red") is None


def test_other_lettering_on_the_same_template_is_another_meme_even_if_it_cannot_be_read(known):
    other = "when the kettle is on and\nthe muffins were all gone"
    remember(known, 1, "read", meme(0))
    remember(known, 1, "unread", meme(0), None)
    for lettering, sent in [(other, None), (None, None), (other, "a title"), (None, "a title")]:
        assert found(known, meme(0, other), lettering, sent) is None
    assert found(known, scene(0), "") is None


def test_a_word_that_is_too_small_for_the_outline_is_told_apart_by_ocr(known):
    love, hate = (f"my neighbours all {verb} the new bakery" for verb in ("love", "hate"))
    first, second = (written(scene(0).resize((1600, 1200)), text, height=14) for text in (love, hate))
    remember(known, 1, "bakery", first, love)
    assert found(known, second, love) == "bakery"
    assert found(known, second, hate) is found(known, second, hate, "a title") is None


@pytest.mark.parametrize(
    "other",
    [
        "we should all welcome\nthe geese that come\nto our pond in spring",
        "we should avoid\nthe geese that come\nto our pond in spring",
        "we should not all chase\nthe geese that come\nto our pond in spring",
        "we should all chase\nthe geese that come",
    ],
)
def test_a_plain_card_with_another_sentence_is_another_meme(known, other):
    text = "we should all chase\nthe geese that come\nto our pond in spring"
    remember(known, 1, "geese", card(text), text)
    assert found(known, saved(card(text), "JPEG"), text) == "geese"
    assert found(known, card(other), other) is None


def test_a_blank_picture_or_a_watermark_is_no_evidence(known):
    mark = "made with memepot.example"
    remember(known, 1, "marked", written(scene(0), mark, (100, 260)), mark)
    remember(known, 1, "blank", file := saved(Image.new("RGB", (99, 99))), "")
    assert found(known, written(scene(1), mark, (100, 260)), mark) is None
    assert [found(known, upload, "") for upload in (file, Image.new("RGB", (400, 300)))] == ["blank", None]


def test_wordless_pictures_that_differ_only_in_colour_do_not_match(known):
    red, blue = (ImageOps.colorize(scene(0).convert("L"), "black", "white", colour) for colour in ("#d55", "#58d"))
    remember(known, 1, "red", red, "")
    assert [found(known, upload, "") for upload in (red.convert("L"), blue)] == ["red", None]


def test_a_clip_matches_only_as_a_whole(known):
    black, text = Image.new("RGB", (400, 300)), "made with clippot\nfollow us for more"
    opening, end = scene(50), card(text)
    remember(known, 1, "clip", [black, opening, scene(0), end], text)
    assert found(known, [opening, scene(9), scene(0), end], text) == "clip"
    for frames in ([black, opening, scene(1), end], [opening, end], [black, scene(1)], end):
        assert found(known, frames, text) is None
    remember(known, 1, "still", meme(2))
    assert found(known, [scene(1), meme(2)]) == "still"


def test_an_allowance_survives_being_saved_again_and_covers_no_further_words_or_frames(known):
    remember(known, 0, "tea", file := saved(meme(0)))
    assert found(known, saved(meme(0), "JPEG", quality=90)) == found(known, file, caption=CAPTION.upper()) == "tea"
    assert found(known, file, caption="a title") is found(known, file, further=("a title",)) is None
    assert found(known, meme(0), f"{CAPTION} not") is None
    assert found(known, [meme(0), written(meme(0), ".", height=8)]) is None
    remember(known, 0, "clip", [scene(1), scene(2)], "")
    assert found(known, [scene(1), scene(2)], "") == "clip"
    assert found(known, [scene(1), scene(2), scene(1)], "") is None


def test_no_word_that_is_added_to_a_given_caption_inherits_an_allowance(known):
    remember(known, 0, "tea", file := saved(meme(0)), caption=CAPTION)

    @settings(max_examples=25)
    @given(st.text(st.characters(categories=("L", "N", "P", "So")), min_size=1), st.integers(0, len(CAPTION)))
    def check(word, place):
        assert found(known, file, caption=f"{CAPTION[:place]} {word} {CAPTION[place:]}") is None

    check()


@pytest.mark.parametrize("size", [(200, 150), (640, 480), (2000, 1200)])
def test_nothing_legible_that_is_added_to_a_picture_inherits_its_allowance(known, size):
    """OCR is made to miss the addition, and the features do not move, so the pixels alone must show it."""
    picture = Image.new("RGBA", size)  # The lowest quarter stays transparent.
    picture.paste(scene(0).resize((size[0], size[1] * 3 // 4)))
    remember(known, 0, "allowed", picture, "")
    assert found(known, picture.copy(), "") == "allowed"

    @settings(max_examples=6 if size[0] > 1000 else 40, phases=[Phase.generate])
    @given(
        st.sampled_from(["no", "not", "and you"]), st.floats(0, 0.85), st.floats(0, 0.9), st.integers(7, 40), st.data()
    )
    def check(text, x, y, height, data):
        place = (int(x * size[0]), int(y * size[1]))
        faint = tuple(level + (16 if level < 128 else -16) for level in picture.getpixel(place)[:3])
        ink, rim = data.draw(st.sampled_from([(faint, None), ("grey", None), ("white", "black"), ("red", None)]))
        changed = written(picture, text, place, height, ink, rim)
        if np.abs(np.asarray(changed, np.int16) - np.asarray(picture)).max() >= 2:
            assert found(known, changed, "") is None

    check()
    for padding in ((0, 0, 0, 1), (0, size[1], 0, size[1])):
        assert found(known, written(ImageOps.expand(picture, padding, "white"), "not", (2, 2), 8, "black"), "") is None


def test_what_a_jpeg_may_differ_by_hides_no_lettering(known):
    picture = scene(0)
    remember(known, 0, "allowed", picture, "")
    assert found(known, saved(picture, "JPEG", quality=90), "") == "allowed"

    @settings(max_examples=40, phases=[Phase.generate])
    @given(st.integers(0, 370), st.integers(0, 270), st.integers(8, 30), st.booleans())
    def check(x, y, height, is_outlined):
        faint = tuple(level + (40 if level < 128 else -40) for level in picture.getpixel((x + 6, y + 6)))
        changed = written(picture, "not", (x, y), height, *(("white", "black") if is_outlined else (faint, None)))
        assert found(known, saved(changed, "JPEG", quality=90), "") is None

    check()


def test_the_nearest_known_memes_need_not_match(known):
    remember(known, 1, "tea", meme(0))
    remember(known, 0, "other", scene(1), "", features=1)
    nearest = known.nearest(query(meme(2), "when the kettle is on"), 5)
    assert [(one.id, one.label) for one in nearest] == [("tea", 1), ("other", 0)]
    assert 0.3 < nearest[0].shared_words < 0.5
