import errno
import io
import sys
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from PIL import Image

from hcedge import InferenceError, InputError
from hcedge.inputs import images, resizing, tokens
from tests.runtime.inputs.pictures import PICTURE, encoded, seen


def with_views(preprocessor, **changes):
    return replace(preprocessor, settings=msgspec.structs.replace(preprocessor.settings, find_views=True), **changes)


def noise(size):
    return Image.fromarray(np.random.default_rng(0).integers(40, 200, (size[1], size[0], 3), dtype=np.uint8))


@pytest.mark.parametrize(("module", "step"), [(resizing, "squash"), (tokens, "caption_windows")])
@pytest.mark.parametrize(
    ("raised", "reported"),
    [
        (OverflowError, InputError),
        (MemoryError, InferenceError),
        (ImportError, InferenceError),
        (OSError(errno.ENOSPC, "No space left"), InferenceError),
    ],
)
def test_whatever_preparing_one_meme_raises_is_that_rows_error(
    fp32, memes, monkeypatch, module, step, raised, reported
):
    original, calls = getattr(module, step), []

    def fail_once(*arguments, **options):
        calls.append(None)
        if len(calls) == 2:
            raise raised
        return original(*arguments, **options)

    monkeypatch.setattr(module, step, fail_once)
    codes = [prediction.code for prediction in fp32.predict_many([(memes[0].image, "tea")] * 3)]
    assert [code for code in codes if code] == [reported.code]


def test_too_many_open_files_are_not_the_memes_fault(memes, monkeypatch):
    def fail(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("pathlib.Path.read_bytes", fail)
    with pytest.raises(InferenceError, match="Too many open files"):
        seen(memes[0].image)


def test_a_decoder_that_does_not_load_is_not_the_memes_fault(monkeypatch):
    data = encoded(PICTURE, "WEBP")
    monkeypatch.setitem(sys.modules, "PIL._webp", None)
    with pytest.raises(InferenceError, match="_webp"):
        seen(data)


def test_too_many_windows_are_refused_before_the_text_tower_starts(fp32):
    started = []
    with pytest.raises(InputError, match="past the limit"):
        fp32.preprocessor.prepare(PICTURE, "", ["tea"] * 280, on_windows=started.append)
    assert not started


def test_an_upload_with_no_caption_is_decoded_once(fp32, memes, monkeypatch):
    pytest.importorskip("rapidocr")
    original, calls = images.decode, []
    monkeypatch.setattr(
        images, "decode", lambda *arguments, **options: calls.append(None) or original(*arguments, **options)
    )
    prepared = fp32.preprocessor.prepare(memes[0].image, None)
    assert len(calls) == 1
    assert np.array_equal(prepared.pixels, fp32.preprocessor.prepare(memes[0].image, "").pixels)


def test_padding_changes_the_pixels_only_of_a_model_without_views(fp32):
    canvas = Image.new("RGB", (200, 500), "white")
    canvas.paste(picture := noise((200, 160)), (0, 170))
    plain = replace(fp32.preprocessor, settings=msgspec.structs.replace(fp32.preprocessor.settings, find_views=False))
    expected = plain.prepare(picture, "").pixels
    assert np.array_equal(with_views(plain).prepare(canvas, "").pixels, expected)
    assert not np.array_equal(plain.prepare(canvas, "").pixels, expected)


def test_a_small_picture_in_a_large_jpeg_is_decoded_in_full(fp32):
    canvas, data = Image.new("RGB", (640, 640), "white"), io.BytesIO()
    canvas.paste(noise((240, 240)), (200, 200))
    canvas.save(data, "JPEG", quality=95)
    exact, reduced = (with_views(fp32.preprocessor, reduced_decoding=choice) for choice in (False, True))
    assert np.array_equal(reduced.prepare(data.getvalue(), "").pixels, exact.prepare(data.getvalue(), "").pixels)
