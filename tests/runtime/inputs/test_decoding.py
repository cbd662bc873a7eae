"""Damaged files whose pixels are all there, files with pixels missing, and files that would stall the decoder."""

import re
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hcedge import InputError
from tests.runtime.inputs.pictures import PICTURE, chunk, encoded, seen, with_chunk

JPEGS = {
    "baseline": encoded(PICTURE, "JPEG"),
    "optimised": encoded(PICTURE[..., 0], "JPEG", optimize=True),
    "progressive": encoded(PICTURE, "JPEG", progressive=True),
    "restarts": encoded(PICTURE[:16, :, 0].repeat(2, axis=1)[:, :40], "JPEG", restart_marker_blocks=1),
}
RGBA = np.dstack([PICTURE, PICTURE[::-1, :, 0]])
LARGE = zlib.compress(b" " * 3_000_000)
OPTIONAL_CHUNKS = {
    "large text": chunk(b"zTXt", b"Comment\0\0" + LARGE),
    "large XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
    "large profile": chunk(b"iCCP", b"name\0\0" + LARGE),
    "profile of an unknown compression": chunk(b"iCCP", b"name\0\7abc"),
    "short resolution": chunk(b"pHYs", b"\0"),
    "bad checksum": chunk(b"tEXt", b"Comment\0tea", damaged=True),
    "bad private chunk": chunk(b"prVt", b"tea", damaged=True),
}


@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_needs_no_end_marker(name):
    data = JPEGS[name]
    for cut in (data[:-2], data[:-1], data[:-2] + bytes(50)):
        assert np.array_equal(seen(cut)[0], seen(data)[0])


@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_that_is_cut_anywhere_else_is_an_error(name):
    data = JPEGS[name]
    markers = [match.start() + shift for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data) for shift in (0, 2)]
    for end in (*markers, *range(10, len(data) - 4, 13)):
        with pytest.raises(InputError, match="truncated"):
            seen(data[:end])


@pytest.mark.parametrize("name", OPTIONAL_CHUNKS)
@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
def test_a_png_survives_its_optional_chunks(name, before):
    data = encoded(PICTURE, transparency=tuple(PICTURE[0, 0].tolist()))
    assert seen(data)[0][0, 0].tolist() == [128] * 3
    assert np.array_equal(seen(with_chunk(data, OPTIONAL_CHUNKS[name], before))[0], seen(data)[0])


def test_a_png_with_rows_missing_is_an_error():
    data = with_chunk(encoded(PICTURE), OPTIONAL_CHUNKS["bad checksum"])
    with pytest.raises(InputError, match="truncated"):
        seen(data[: len(data) // 2])


def png_of(rows, interlaced=False):
    """Write the first `rows` rows of PICTURE in a stream that ends properly."""
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    parts = [PICTURE[top::down, left::across] for top, down, left, across in passes] if interlaced else [PICTURE]
    lines = [b"\0" + row.tobytes() for part in parts for row in part]
    header = chunk(b"IHDR", struct.pack(">2I5B", 30, 20, 8, 2, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"".join(lines[:rows]))) + chunk(b"IEND", b"")


@pytest.mark.parametrize("interlaced", [False, True])
def test_a_png_whose_pixels_end_early_is_truncated(interlaced):
    assert np.array_equal(seen(png_of(None, interlaced))[0], PICTURE)
    for rows in (1, 10, -1):
        with pytest.raises(InputError, match="truncated"):
            seen(png_of(rows, interlaced))


def test_an_avif_from_early_libavif_keeps_its_alpha():
    data = encoded(RGBA, "AVIF")
    start = data.index(b"ipma") - 4
    entries = data[start + 16 : start + int.from_bytes(data[start : start + 4], "big")]
    halves = entries[: 3 + entries[2]], entries[3 + entries[2] :]
    boxes = b"".join(struct.pack(">I4sII", 16 + len(half), b"ipma", 0, 1) + half for half in halves)
    old = bytearray(data[:start] + boxes + data[start + 16 + len(entries) :])
    # The boxes around them grow by one header, and so do the offsets of the colour and the alpha.
    for place in (old.index(b"meta") - 4, old.index(b"iprp") - 4, old.index(b"iloc") + 18, old.index(b"iloc") + 32):
        struct.pack_into(">I", old, place, struct.unpack_from(">I", old, place)[0] + 16)
    assert np.array_equal(seen(old)[0], seen(data)[0])


def with_scans(count, size=(64, 64)):
    data = encoded(Image.new("L", size), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * (count - data.count(b"\xff\xda")) + data[-2:]


def test_repeated_scans_are_refused_before_decoding():
    assert seen(with_scans(100))
    for data in (with_scans(101), with_scans(101)[:-2]):
        with pytest.raises(InputError, match="101 scans is past"):
            seen(data)
    with pytest.raises(InputError, match="50 scanned megapixels is past"):
        seen(with_scans(50, (1000, 1000)), scanned_megapixels=49)


def test_bytes_in_metadata_or_after_the_image_are_not_scans():
    lookalikes = b"\xff\xda\0\2" * 500
    assert seen(encoded(PICTURE, "JPEG", comment=lookalikes) + lookalikes, scans=1)


def test_a_file_of_countless_tiny_pieces_is_refused():
    gif, jpeg = encoded(PICTURE, "GIF", comment=b"tea"), JPEGS["baseline"]
    for data in (
        with_chunk(encoded(PICTURE), chunk(b"IDAT", b"") * 1000),
        jpeg[:20] + bytes(2000) + jpeg[20:],
        gif.replace(b"\3tea", b"\1t" * 1000),
    ):
        with pytest.raises(InputError, match="limit decoded_megapixels"):
            seen(data, decoded_megapixels=0.5)
    assert seen(jpeg, decoded_megapixels=0.5)


FILES = [*JPEGS.values(), *(encoded(RGBA, kind) for kind in ("PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"))]


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=4))
def test_any_damage_gives_pixels_or_an_input_error(data, damage):
    data = bytearray(data)
    for position, value in damage:
        data[position % len(data)] = value
    try:
        assert seen(data, megapixels=1)[0].shape[2] == 3
    except InputError as error:
        assert not str(error).endswith(": ")
