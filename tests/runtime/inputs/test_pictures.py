import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from hcedge.evaluation.edits import EDITS
from hcedge.inputs.pictures import MAX_PICTURES, find_pictures

MARGINS = st.integers(10, 600)
COLOURS = st.tuples(*[st.integers(0, 255)] * 3)


def photo(width, height, seed=0):
    """Soft blobs of colour that are neither near white nor near black."""
    blobs = np.random.default_rng(seed).integers(70, 200, (12, 12, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BILINEAR)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def overlap(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared)


@given(st.integers(300, 700), st.integers(300, 700), st.integers(0, 1000))
def test_an_ordinary_picture_is_one_whole_view(width, height, seed):
    assert find_pictures(photo(width, height, seed)) == [(0, 0, width, height)]


def test_a_photo_under_a_caption_band_is_one_view():
    meme = ImageOps.expand(photo(500, 350), (0, 150, 0, 0), "white")
    ImageDraw.Draw(meme).text((10, 20), "When the kettle\ntakes its time", "black", font_size=48)
    (view,) = find_pictures(meme)
    assert view.top < 40
    assert view.bottom == meme.height


@given(st.integers(200, 500), st.integers(200, 500), st.tuples(*[MARGINS] * 4), COLOURS)
def test_padding_of_any_colour_is_trimmed_to_the_pixel(width, height, margins, colour):
    left, top = margins[:2]
    padded = ImageOps.expand(noise(width, height), margins, colour)
    assert find_pictures(padded)[-1] == (left, top, left + width, top + height)


@pytest.mark.parametrize("edit", ["padded_white", "padded_black"])
def test_a_padded_meme_with_its_own_margin_shows_the_same_pixels(edit):
    meme = ImageOps.expand(photo(300, 260), 20, "black")
    padded = EDITS[edit](meme)
    assert padded.crop(find_pictures(padded)[0]) == meme.crop(find_pictures(meme)[0]) == photo(300, 260)


def test_padding_is_trimmed_after_jpeg_compression():
    file = io.BytesIO()
    ImageOps.expand(photo(400, 400), (0, 233), "white").save(file, "JPEG", quality=50)
    assert overlap(find_pictures(Image.open(file))[0], (0, 233, 400, 633)) > 0.97


def test_a_mark_in_the_padding_does_not_hide_the_picture_and_stays_in_view():
    padded = ImageOps.expand(photo(400, 400), (0, 230), "white")
    ImageDraw.Draw(padded).rectangle((20, 20, 40, 40), "black")
    assert find_pictures(padded) == [(0, 230, 400, 630), (0, 20, 400, 630)]


def test_coloured_stripes_are_not_margins():
    flag = Image.new("RGB", (300, 300), "yellow")
    flag.paste("red", (0, 0, 300, 100))
    flag.paste("blue", (0, 200, 300, 300))
    assert find_pictures(flag) == [(0, 0, 300, 300)]


@pytest.mark.parametrize("edit", ["screenshot_light", "screenshot_dark"])
@pytest.mark.parametrize("size", [(672, 672), (672, 380), (500, 900)])
def test_a_screenshot_gives_its_picture_and_then_the_whole(edit, size):
    screen = EDITS[edit](photo(*size))
    picture, whole = find_pictures(screen)
    assert screen.crop(picture) == photo(*size)
    assert whole.height > 0.9 * screen.height


@pytest.mark.parametrize("edit", ["blurred", "graded", "patterned"])
@pytest.mark.parametrize("size", [(640, 640), (640, 400), (600, 900)])
def test_a_picture_is_found_whatever_surrounds_it(edit, size):
    meme = photo(*size)
    ImageDraw.Draw(meme).text(
        (30, 20), "WHEN THE KETTLE\nTAKES ITS TIME", "white", font_size=60, stroke_width=2, stroke_fill=0
    )
    story = EDITS[edit](meme)
    picture, whole = find_pictures(story)
    left, top = (story.width - size[0]) // 2, (story.height - size[1]) // 2
    # A line of the pattern can lie just beside the picture's own edge.
    assert overlap(picture, (left, top, left + size[0], top + size[1])) >= (0.9 if edit == "patterned" else 1)
    assert whole == (0, 0, *story.size)


def test_a_picture_is_found_on_a_card_on_a_desktop_page():
    page = Image.new("RGB", (1920, 1080), "#d8dce2")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1920, 60), "navy")
    draw.rectangle((600, 120, 1300, 1040), "white")
    for top in range(140, 1040, 60):
        draw.text((40, top), "Menu", "black", font_size=24)
    for top in (150, 960):
        draw.text((640, top), "A line of the post", "black", font_size=24)
    page.paste(photo(560, 480), (670, 300))
    assert find_pictures(page)[0] == (670, 300, 1230, 780)


@given(st.integers(100, 200), st.floats(3.1, 30), st.booleans())
def test_the_panels_of_a_strip_cover_all_of_it(short, aspect, tall):
    size = (short, int(short * aspect))[:: 1 if tall else -1]
    boxes = find_pictures(noise(*size))
    whole, *panels = boxes[boxes.index((0, 0, *size)) :]
    covered = np.zeros(size[::-1], bool)
    for panel in panels:
        covered[panel.top : panel.bottom, panel.left : panel.right] = True
    assert covered.all()
    assert max(panel.area for panel in panels) <= whole.area / 3


@given(
    st.integers(1, 900),
    st.integers(1, 900),
    COLOURS,
    st.lists(st.tuples(*[st.integers(0, 600)] * 4, COLOURS), max_size=6),
)
def test_any_frame_gives_a_few_boxes_inside_it(width, height, background, rectangles):
    frame = Image.new("RGB", (width, height), background)
    for left, top, across, down, colour in rectangles:
        frame.paste(colour, (left, top, left + across, top + down))
    pictures = find_pictures(frame)
    assert 1 <= len(pictures) <= MAX_PICTURES
    assert all(0 <= v.left < v.right <= width and 0 <= v.top < v.bottom <= height for v in pictures)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (200, 100)])
def test_every_edit_takes_any_shape_and_leaves_the_original(edit, size):
    original = noise(*size)
    copy = EDITS[edit](original)
    assert (copy.mode, min(copy.size) > 0, original) == ("RGB", True, noise(*size))
