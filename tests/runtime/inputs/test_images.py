import io
import os
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from hcedge import InputError, Limits
from hcedge.inputs import appearance, decoding, images
from hcedge.inputs.resizing import squash
from tests.runtime.inputs.pictures import PICTURE, encoded, seen


def animation(durations, kind="GIF"):
    frames = [Image.new("RGB", (8, 8), (40 * (i % 7), 40 * (i // 7), 0)) for i in range(len(durations))]
    return encoded(frames[0], kind, save_all=True, append_images=frames[1:], duration=durations, lossless=True)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_files_give_the_picture_whatever_their_name(kind, tmp_path):
    path = tmp_path / "meme.jpg"
    path.write_bytes(encoded(PICTURE, kind, lossless=True))
    for source in (path, str(path), path.read_bytes(), Image.open(path), PICTURE):
        assert np.array_equal(seen(source)[0], PICTURE)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [("JPEG", "RGB", {"progressive": True}), ("JPEG", "CMYK", {}), ("AVIF", "RGB", {}), ("GIF", "RGB", {})],
)
def test_lossy_files_keep_their_colour(kind, mode, options):
    data = encoded(Image.new("RGB", (16, 16), (200, 40, 90)).convert(mode), kind, **options)
    assert seen(data)[0][8, 8].tolist() == pytest.approx([200, 40, 90], abs=4)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(PICTURE, kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape[:2] == ((30, 20) if orientation > 4 else (20, 30))
    assert np.array_equal(seen(data)[0], upright)
    assert np.array_equal(seen(Image.open(io.BytesIO(data)))[0], upright)


def test_broken_exif_is_ignored():
    assert np.array_equal(seen(encoded(PICTURE, exif=b"Exif\0\0nonsense"))[0], PICTURE)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(kind):
    grey = PICTURE[..., 0]
    assert np.array_equal(seen(encoded(grey.astype(np.uint16) * 257, kind))[0][..., 1], grey)


def test_transparency_is_composited_on_mid_grey():
    pixels = np.array([[[9, 99, 199, 0], [255, 255, 255, 255], [0, 0, 0, 255], [0, 0, 0, 128]]], np.uint8)
    assert seen(encoded(pixels))[0][0, :, 0].tolist() == [128, 255, 0, 64]


@pytest.mark.parametrize(("dtype", "key"), [(np.uint8, 7), (np.uint16, 7)])
def test_a_transparent_key_colour_is_hidden(dtype, key):
    data = encoded(np.array([[key, 0]], dtype), transparency=key)
    assert seen(data)[0][0, :, 0].tolist() == [128, 0]


@given(
    st.sampled_from(
        ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "RGBa", "CMYK", "YCbCr", "HSV", "I;16", "I;16B"]
    ),
    st.integers(1, 40),
    st.integers(1, 40),
    st.randoms(),
)
def test_every_mode_and_size_becomes_the_towers_square(mode, width, height, random):
    size = len(Image.new(mode, (width, height)).tobytes())
    image = Image.frombytes(mode, (width, height), np.random.default_rng(random.getrandbits(32)).bytes(size))
    before = image.tobytes()
    (frame,) = images.frames(image, Limits())
    pixels = squash(frame.flat, 16)
    assert (pixels.shape, pixels.dtype, image.tobytes()) == ((16, 16, 3), np.uint8, before)


def test_a_short_animation_is_scored_whole_and_left_as_it_was():
    image = Image.open(io.BytesIO(animation([50] * 5)))
    image.seek(2)
    assert list(seen(image)) == [0, 1, 2, 3, 4]
    assert image.tell() == 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"])
def test_a_truncated_file_is_an_error(kind):
    data = encoded(np.tile(PICTURE, (5, 5, 1)), kind)
    with pytest.raises(InputError):
        seen(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a readable image: the file is empty"),
        (encoded(PICTURE)[:20] + b"\1" + encoded(PICTURE)[21:], "checksum in b'IHDR'"),
        (encoded(PICTURE, "JPEG")[:100], "truncated"),
        (encoded(PICTURE, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc0\0\x11\x0c"), "12-bit"),
        (encoded(PICTURE, "PPM"), "not a readable image"),
        ("no/such.png", "no/such.png: No such file"),
        ("nul\0.png", "cannot read"),
        (".", "not a regular file"),
        (PICTURE / 255, "must be uint8"),
        (PICTURE.transpose(2, 0, 1), "must be uint8"),
        (PICTURE[:0], "no pixels"),
        (Image.new("F", (4, 4)), "8 or 16 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        seen(source)


def test_grey_and_transparent_arrays_are_read_as_their_files_are():
    rgba = np.dstack([PICTURE, PICTURE[::-1, :, 0]])
    for array in (rgba, rgba[..., 0], rgba[..., 2:], rgba[::2, ::-1]):
        assert np.array_equal(seen(array)[0], seen(encoded(array))[0])
    assert np.array_equal(seen(rgba[..., :1])[0], np.repeat(rgba[..., :1], 3, axis=2))
    (frame,) = images.frames(encoded(rgba), Limits())
    assert np.array_equal(frame.image, rgba)


@pytest.mark.parametrize("size", [(65_536, 1), (1, 65_536)])
def test_a_long_side_is_refused_whatever_the_area(size):
    image = Image.new("L", size)
    for source in (image, np.asarray(image), encoded(image), encoded(image, "TIFF")):
        with pytest.raises(InputError, match="65536 side pixels"):
            seen(source)
    assert seen(encoded(image), side_pixels=70_000)[0].shape[:2] == size[::-1]


def test_libheif_and_ffmpeg_are_loaded_only_for_their_own_files(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 40, 90))).save(tmp_path / "photo", quality=95)
    assert images.is_image(tmp_path / "photo")
    assert seen(tmp_path / "photo")[0][8, 8].tolist() == pytest.approx([200, 40, 90], abs=4)
    for kind in ("JPEG", "AVIF"):
        (tmp_path / kind).write_bytes(encoded(PICTURE, kind))
    program = (
        "import sys; from hcedge.inputs import images; "
        "[list(images.frames(name, images.Limits())) for name in sys.argv[1:]]; "
        "sys.exit('pillow_heif' in sys.modules or 'av' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "JPEG", tmp_path / "AVIF"], check=True)


def test_without_the_extra_heic_is_an_error_that_names_it(monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (64, 32))).save(file := io.BytesIO())
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"is HEIC.*\[heic\]") as raised:
        seen(file.getvalue())
    assert raised.value.code == "missing_extra"


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_frame_says_whether_it_was_reduced(mode):
    image = Image.new(mode, (64, 64))
    for kind, enough, side in (("JPEG", 16, 16), ("JPEG", 33, 64), ("JPEG", None, 64), ("PNG", 16, 64)):
        (frame,) = images.frames(encoded(image, kind), Limits(), enough=enough)
        assert (frame.image.width, frame.reduced) == (side, side < 64)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="not a regular file"):
        seen(tmp_path / "pipe.png")


@pytest.mark.parametrize(
    "limit",
    [
        {"file_megabytes": 1e-4},
        {"megapixels": 1e-5},
        {"clip_megapixels": 1e-5},
        {"decoded_frames": 9},
        {"decoded_megapixels": 1},
    ],
)
def test_each_limit_refuses_by_name(limit):
    with pytest.raises(InputError, match=next(iter(limit))) as raised:
        seen(animation([50] * 10), **limit)
    assert (raised.value.code, "Raise" in raised.value.fault) == ("past_limit", False)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "I;16", "CMYK"])
def test_a_frame_past_the_working_size_looks_as_it_would_below_it(mode, monkeypatch):
    source = Image.fromarray(np.dstack([PICTURE, PICTURE[::-1, :, 0]]))
    small = Image.fromarray(PICTURE[..., 0].astype(np.uint16) * 257) if mode == "I;16" else source.convert(mode)
    expected = seen(small)[0]
    monkeypatch.setattr(decoding, "STILL_MEGAPIXELS", 1e-3)
    monkeypatch.setattr(appearance, "_BAND_PIXELS", 1000)
    assert np.abs(seen(small.resize((90, 60), Image.Resampling.NEAREST))[0] - expected.astype(int)).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"])
def test_a_still_past_the_budget_is_refused_before_it_is_decoded(kind, monkeypatch):
    data = encoded(Image.new("RGB", (500, 500)), kind)
    assert seen(data, decoded_megapixels=30)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match="limit decoded_megapixels"):
        seen(data, decoded_megapixels=0.5)


def test_a_gif_cannot_outgrow_the_limit_in_a_later_frame():
    data = encoded(Image.new("P", (4, 4)), "GIF")
    frame = data[data.index(b",\0\0\0\0") : -1]
    far_off = b"," + (3000).to_bytes(2, "little") * 2 + frame[5:]
    with pytest.raises(InputError, match="megapixels is past"):
        seen(data[:-1] + far_off + b";", megapixels=1)
