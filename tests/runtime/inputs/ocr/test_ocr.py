"""A classifier whose bundle has no OCR graphs reads missing captions with the `ocr` extra's models."""

import json
import sys
from dataclasses import replace

import pytest
from PIL import ExifTags, Image

from hcedge import InputError
from hcedge.errors import UnreadTextError
from tests.lettering import RUSSIAN, foreign, lettered, plain

pytest.importorskip("rapidocr")


@pytest.fixture
def without_ocr(monkeypatch):
    def remove():
        monkeypatch.setitem(sys.modules, "rapidocr", None)

    return remove


def test_a_missing_caption_is_read_panel_by_panel(fp32):
    image = lettered(
        ((20, 20), "me waiting\nfor the kettle"), ((400, 26), "the kettle\nasleep"), ((180, 330), "every morning")
    )
    result = fp32.predict(image)
    assert plain(result.text) == "me waiting for the kettle the kettle asleep every morning"
    given = fp32.predict(image, result.text)
    assert (given.score, given.text) == (result.score, None)


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (9000, 2), (3, 20000)])
def test_an_image_with_no_text_has_the_empty_caption(fp32, size):
    result = fp32.predict(blank := Image.new("RGB", size, "white"))
    assert (result.text, result.score) == ("", fp32.predict(blank, "").score)


def test_text_in_later_frames_is_read_too(fp32, tmp_path):
    first, second = (lettered(((20, 20), "wait for it"), ((20, 300), text)) for text in ("", "fresh cake"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    assert plain(fp32.predict(tmp_path / "a.gif").text) == "wait for it fresh cake"


def test_without_the_extra_a_missing_caption_says_so(fp32, memes, without_ocr):
    without_ocr()
    with pytest.raises(InputError, match=r"no caption.*\[ocr,cpu\]"):
        fp32.predict(memes[0].image)
    assert fp32.predict(memes[0].image, "").error is None


def test_saved_scores_carry_their_captions(cli, bundle, memes, write_manifest, tmp_path, without_ocr):
    (tmp_path / "in").mkdir()
    lettered(((20, 20), "tea and cake")).save(tmp_path / "in" / "a.png")
    options = ("--device", "cpu", "--precision", "fp32")
    assert plain(json.loads(cli("predict", bundle, tmp_path / "in" / "a.png").stdout)["text"]) == "tea and cake"
    manifest = write_manifest([replace(memes[0], image="in/a.png", id="a.png", caption=None)])
    cli("predict", bundle, tmp_path / "in", "-o", tmp_path / "scores.jsonl", *options)
    without_ocr()
    assert "PASSED" in cli("parity", bundle, manifest, "--reference", tmp_path / "scores.jsonl", *options).stdout


def test_exif_turns_an_image_once(fp32, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 5  # This one mirrors, so a second turn could not be read back.
    lettered(((20, 20), "tea and cake")).transpose(Image.Transpose.TRANSPOSE).save(tmp_path / "a.jpg", exif=exif)
    assert plain(fp32.predict(tmp_path / "a.jpg").text) == "tea and cake"


def test_transparency_reaches_the_reader(fp32):
    image = lettered(((20, 20), "tea and cake"), ink=(128, 128, 128), paper=(0, 0, 0, 0), mode="RGBA")
    assert plain(fp32.predict(image).text) == "tea and cake"


def test_unread_text_is_that_rows_error(fp32):
    unread, read = fp32.predict_many([(foreign(RUSSIAN), None), (lettered(((20, 20), "tea")), None)])
    assert read.text == "tea"
    assert "--ocr-script" in unread.error
    with pytest.raises(UnreadTextError):
        fp32.predict(foreign(RUSSIAN))
