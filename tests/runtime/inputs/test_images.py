import io
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from hcedge import InputError, Limits
from hcedge.inputs import images
from hcedge.inputs.resizing import squash

PICTURE = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def seen(source, **limits):
    return {number: np.asarray(frame) for number, frame in images.frames(source, Limits(**limits))}


def animation(durations, kind="GIF"):
    frames = [Image.new("RGB", (8, 8), (5 * i % 256, 5 * i // 256 * 20, 0)) for i in range(len(durations))]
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


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"])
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
    ((_, frame),) = images.frames(image, Limits())
    pixels = squash(frame, 16)
    assert (pixels.shape, pixels.dtype, image.tobytes()) == ((16, 16, 3), np.uint8, before)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_frames_are_sampled_by_time_on_screen(kind):
    durations = [20] * 40
    durations[27] = 5000
    frames = seen(animation(durations, kind))
    assert len(frames) == 8
    assert {0, 27} <= set(frames)
    assert max(frames) > 32
    assert all(pixels[0, 0, 0] == 5 * number for number, pixels in frames.items())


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
        (b"", "not a readable image"),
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


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="not a regular file"):
        seen(tmp_path / "pipe.png")


@pytest.mark.parametrize(
    "limit", [{"file_megabytes": 1e-4}, {"megapixels": 1e-5}, {"decoded_frames": 9}, {"decoded_megapixels": 6e-4}]
)
def test_each_limit_refuses_by_name(limit):
    with pytest.raises(InputError, match=next(iter(limit))):
        seen(animation([50] * 10), **limit)


def test_a_gif_is_refused_before_all_its_frames_are_counted():
    with pytest.raises(InputError, match=r"^6 decoded frames is past"):
        seen(animation([50] * 40), decoded_frames=5)


def test_a_gif_cannot_outgrow_the_limit_in_a_later_frame():
    data = encoded(Image.new("P", (4, 4)), "GIF")
    frame = data[data.index(b",\0\0\0\0") : -1]
    far_off = b"," + (3000).to_bytes(2, "little") * 2 + frame[5:]
    with pytest.raises(InputError, match="megapixels is past"):
        seen(data[:-1] + far_off + b";", megapixels=1)
