"""What the full-precision reader makes of drawn images."""

import random
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw, ImageFont

from hcedge.bundle.ocr import DETECTOR, RECOGNISER
from hcedge.errors import UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr import full_precision_reader
from hcedge.inputs.ocr.stock import load_stock, stock_path
from tests.lettering import ARABIC, RUSSIAN, bold, foreign, lettered, plain

pytest.importorskip("rapidocr")

WORDS = ["apple", "bread", "candle", "daisy", "engine", "forest", "garden", "honey"]
MEME = lettered(((20, 20), "when the tea is ready"), ((20, 320), "and the cake is gone"))


@pytest.fixture
def calls():
    """The name of the graph for each image that the reader has run."""
    return []


@pytest.fixture
def read(calls):
    reader = full_precision_reader(1)

    def run(graph, images):
        calls.extend([graph] * len(images))
        return reader.run(graph, images)

    return lambda *frames, **limits: plain(replace(reader, run=run).read(map(Frame, frames), Limits(**limits)))


def test_large_lettering_takes_one_pass_and_one_reading_of_each_line(read, calls):
    assert read(MEME) == "when the tea is ready and the cake is gone"
    assert calls == [DETECTOR, RECOGNISER, RECOGNISER]


def test_the_detector_is_loaded_without_denormal_weights():
    graph = load_stock(stock_path(DETECTOR)).graph
    tensors = [*graph.initializer, *(node.attribute[0].t for node in graph.node if node.op_type == "Constant")]
    weights = np.abs(np.concatenate([onnx.numpy_helper.to_array(tensor).ravel() for tensor in tensors]))
    assert weights[weights > 0].min() > np.finfo(np.float32).tiny


def test_a_textured_picture_takes_one_pass(read, calls):
    noise = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    assert (read(Image.fromarray(noise).resize((960, 720))), calls) == ("", [DETECTOR])


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_turned_text_is_read_in_its_own_order(read, degrees):
    assert read(MEME.rotate(degrees, expand=True)) == "when the tea is ready and the cake is gone"


@pytest.mark.parametrize(("size", "height"), [((3840, 2160), 16), ((1080, 9000), 22), ((900, 900), 12)])
def test_small_print_is_read_on_a_large_frame(read, size, height):
    generator = random.Random(height)
    lines = [f"please bring the {word}" for word in WORDS[:4]]
    placed = [((generator.randrange(40, 90), size[1] * row // 4 + 60), line) for row, line in enumerate(lines)]
    assert read(lettered(*placed, size=size, height=height, ink="black", paper="white")) == " ".join(lines)


def test_small_print_is_read_beside_large_lettering(read):
    image = lettered(((20, 20), "GOOD MORNING"), size=(1200, 1200), height=130)
    ImageDraw.Draw(image).text((600, 1100), "the kettle is on the stove", "white", ImageFont.load_default(15))
    assert read(image) == "good morning the kettle is on the stove"


def test_a_line_across_several_tiles_keeps_every_word(read):
    line = " ".join(WORDS * 4)
    assert read(lettered(((10, 300), line), size=(2400, 700), height=20, ink="black", paper="white")) == line


def test_lettering_of_every_colour_shows_on_transparency(read):
    image = Image.new("RGBA", (400, 400))
    for row, (word, ink) in enumerate(zip(WORDS, ["white", "black", "grey", "red", "blue"], strict=False)):
        ImageDraw.Draw(image).text((20, 20 + 70 * row), word, ink, ImageFont.load_default(44))
    assert read(image) == " ".join(WORDS[:5])


@pytest.mark.parametrize("lines", [RUSSIAN, ARABIC])
def test_another_script_is_refused(read, lines):
    with pytest.raises(UnreadTextError, match="--ocr-script"):
        read(foreign(lines))


def test_a_watermark_in_another_script_is_no_reason_to_refuse(read):
    watermark = foreign(["ЖДУ ДРУЗЕЙ"], height=16).crop((20, 20, 160, 60))
    for image, text in ((MEME.copy(), "when the tea is ready and the cake is gone"), (lettered(), "")):
        image.paste(watermark, (480, 180))
        assert read(image) == text


def test_dense_text_is_refused_before_it_is_recognised(read, calls):
    patch = lettered(((0, 0), "\n".join([" ".join(WORDS * 2)] * 10)), size=(600, 200), height=12, paper="black")
    with pytest.raises(UnreadTextError, match="more text"):
        read(Image.fromarray(np.tile(patch, (20, 7, 1))))
    assert calls == [DETECTOR]


def test_text_past_the_limit_is_unread_and_never_cut(read):
    with pytest.raises(UnreadTextError, match="caption_characters"):
        read(MEME, caption_characters=30)


def test_all_frames_share_one_budget(read, calls):
    frames = [lettered(((20, 300), word)) for word in WORDS]
    assert read(frames[0], ocr_steps=250) == WORDS[0]
    with pytest.raises(UnreadTextError, match="ocr_steps"):
        read(*frames, ocr_steps=250)
    assert calls.count(DETECTOR) <= 4


def test_a_line_that_stays_on_screen_is_recognised_once(read, calls):
    frames = [lettered(((20, 20), "wait for it"), ((20, 300), word)) for word in WORDS[:3]]
    assert read(*frames) == "wait for it apple bread candle"
    assert calls.count(RECOGNISER) == 4


def test_a_caption_over_moving_footage_is_recognised_once(read, calls):
    frames = [Image.fromarray(np.random.default_rng(seed).integers(0, 200, (4, 6, 3), np.uint8)) for seed in range(3)]
    frames = [frame.resize((640, 400)) for frame in frames]
    for frame in frames:
        ImageDraw.Draw(frame).text((40, 300), "wait for it", "white", font_size=40, stroke_width=2, stroke_fill="black")
    assert (read(*frames), calls.count(RECOGNISER)) == ("wait for it", 1)


@pytest.mark.parametrize(
    ("shown", "caption"),
    [
        (["very", "", "very", "good", "very"], "very very good very"),
        (["we", "we will", "we will build", "we will build a"], "we will build a"),
        (["be", "bees", "fresh ca", "fresh cake"], "be bees fresh cake"),
        (["we love the cat", "we love the car"], "we love the cat we love the car"),
    ],
)
def test_text_shown_bit_by_bit_is_read_whole_and_in_order(read, shown, caption):
    assert read(*(lettered(((20, 40), text), size=(320, 120)) for text in shown)) == caption


def test_the_word_i_alone_is_told_from_a_digit(read):
    frames = [lettered(size=(480, 360)) for _ in range(4)]
    for frame, word in zip(frames, ["I", "HAVE", "1", "CAT"], strict=True):
        ImageDraw.Draw(frame).text((240, 320), word, "white", bold(40), "mm", stroke_width=3, stroke_fill="black")
    assert read(*frames) == "i have 1 cat"


def test_each_scene_is_judged_by_its_own_lettering(read):
    with pytest.raises(UnreadTextError):
        read(MEME, foreign(RUSSIAN[1:]), MEME)


def test_a_picture_in_a_screenshot_is_judged_by_its_own_lettering(read):
    posts = "\n".join(["add a comment and join the talk"] * 6)
    screenshot = lettered(((20, 620), posts), size=(540, 960), height=26, ink="black", paper="white")
    screenshot.paste(foreign(RUSSIAN, height=40).crop((0, 0, 540, 400)), (0, 160))
    with pytest.raises(UnreadTextError):
        read(screenshot)


@pytest.mark.parametrize("count", [5, 7])
def test_a_row_of_shapes_is_no_reason_to_refuse(read, count):
    image, step = lettered(size=(480, 360), paper="lightblue"), 480 / count
    for left in np.arange(count) * step:
        ImageDraw.Draw(image).polygon([(left, 260), (left + step / 2, 100), (left + step, 260)], "darkgreen")
        ImageDraw.Draw(image).rectangle((left + step * 0.42, 260, left + step * 0.58, 300), "saddlebrown")
    assert len(read(image)) <= count


@pytest.mark.parametrize("gutter", [20, 30])
def test_two_close_columns_are_read_one_after_the_other(read, gutter):
    left, right = (
        "my cat when the\nbowl is so full and\nthe sun is warm",
        "my boat when the\nwind has gone\nthe sea is flat",
    )
    start = 20 + ImageFont.load_default(26).getlength("bowl is so full and") + gutter
    assert read(lettered(((20, 20), left), ((start, 20), right), height=26)) == plain(f"{left} {right}")


@pytest.mark.parametrize("size", [(1, 1), (2, 700), (65_000, 3), (40, 40_000)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_frame_of_any_shape_can_be_read(read, size, mode):
    assert read(Image.new(mode, size)) == ""


def test_a_small_unread_message_in_the_middle_is_no_watermark(read):
    image = lettered(size=(700, 1200))
    image.paste(foreign([RUSSIAN[0]], height=20).crop((20, 20, 280, 70)), (220, 600))
    with pytest.raises(UnreadTextError):
        read(image)


def test_much_unread_text_is_not_read_again_and_again():
    reader, lines = full_precision_reader(1), []

    def run(graph, images):
        if graph == DETECTOR:
            return reader.run(graph, images)
        lines.extend(images)
        return [np.zeros((1, 2))] * len(images)

    page = lettered(((10, 10), "\n".join([" ".join(WORDS)] * 40)), size=(520, 1150), height=20)
    with pytest.raises(UnreadTextError):
        replace(reader, run=run).read([Frame(page)], Limits())
    assert 40 <= len(lines) <= 50


def test_a_paragraph_that_the_coarse_pass_runs_together_is_read_line_by_line(read):
    lines = [" ".join(random.Random(row).sample(WORDS, 3)) for row in range(14)]
    image = lettered(((10, 500), "\n".join(lines)), size=(520, 1150), height=20)
    ImageDraw.Draw(image).text((10, 20), "GOOD\nMORNING", "white", ImageFont.load_default(100))
    assert read(image) == " ".join(["good morning", *lines])


def test_padding_does_not_hide_faint_lettering(read):
    meme = lettered(((20, 20), "fresh cake\nfor tea"), size=(240, 160), height=18, ink=(105, 165, 215))
    padded = Image.new("RGB", (1100, 2400), "white")
    padded.paste(meme, (400, 1000))
    assert read(padded) == read(meme) == "fresh cake for tea"
