import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from hcedge import Limits
from hcedge.inputs import images
from tests.runtime.inputs.pictures import PICTURE, chunk, encoded, seen, with_chunk

XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
EXIF = Image.Exif()
EXIF[ExifTags.Base.Orientation] = 6
PNG = encoded(PICTURE)
STALE = {
    "XMP in JPEG": ("JPEG", encoded(PICTURE, "JPEG", xmp=XMP)),
    "XMP beside EXIF": ("JPEG", encoded(PICTURE, "JPEG", xmp=XMP, exif=Image.Exif().tobytes())),
    "XMP in WebP": ("WEBP", encoded(PICTURE, "WEBP", xmp=XMP)),
    "XMP in AVIF": ("AVIF", encoded(PICTURE, "AVIF", xmp=XMP)),
    "XMP in TIFF": ("TIFF", encoded(PICTURE, "TIFF", tiffinfo={700: XMP})),
    "XMP in PNG": ("PNG", with_chunk(PNG, chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP))),
    "EXIF in WebP": ("WEBP", encoded(PICTURE, "WEBP", exif=EXIF)),
    "EXIF after the pixels": ("PNG", with_chunk(PNG, chunk(b"eXIf", EXIF.tobytes()[6:]), before=b"IEND")),
}
# The primaries of sRGB and ProPhoto RGB as columns of XYZ under D50.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])


def profile(gamma, primaries=None):
    """Write a matrix profile, or a grey one if there are no primaries."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve, white = b"curv\0\0\0\0" + struct.pack(">IHH", 1, round(gamma * 256), 0), xyz([0.9642, 1, 0.8249])
    tags = {b"wtpt": white, b"kTRC": curve}
    if primaries is not None:
        tags = {b"wtpt": white}
        for name, column in zip((b"r", b"g", b"b"), primaries.T, strict=True):
            tags |= {name + b"XYZ": xyz(column), name + b"TRC": curve}
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, body in tags.items():
        table, offset = table + name + struct.pack(">II", offset, len(body)), offset + len(body)
    space = b"GRAY" if primaries is None else b"RGB "
    header = struct.pack(">I4xI4s4s4s12x4s28x", offset, 0x02100000, b"mntr", space, b"XYZ ", b"acsp") + white[8:]
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def linear(srgb):
    values = srgb / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


@pytest.mark.parametrize("name", STALE)
def test_an_orientation_that_browsers_ignore_is_ignored(name):
    kind, data = STALE[name]
    assert np.array_equal(seen(data)[0], seen(encoded(PICTURE, kind))[0])


@pytest.mark.parametrize("data", [encoded(PICTURE, "JPEG", exif=EXIF), *(data for _, data in STALE.values())], ids=len)
def test_no_later_step_can_turn_a_frame_again(data):
    for source in (data, Image.open(io.BytesIO(data))):
        for frame in images.frames(source, Limits()):
            assert ImageOps.exif_transpose(frame.image).size == frame.image.size


def test_a_callers_image_keeps_its_metadata():
    image = Image.open(io.BytesIO(STALE["EXIF in WebP"][1]))
    assert seen(image)[0].shape == PICTURE.shape
    assert image.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("alpha", [False, True])
def test_a_wide_gamut_file_gives_its_srgb_colours(kind, alpha):
    colours = PICTURE // 2 + 96
    stored = np.rint(255 * (linear(colours) @ (np.linalg.inv(PROPHOTO) @ SRGB).T) ** (1 / 1.8)).astype(np.uint8)
    assert np.abs(stored - colours.astype(int)).mean() > 10
    if alpha:
        stored = np.dstack([stored, np.full(stored.shape[:2], 255, np.uint8)])
        stored[0, :, 3], colours[0] = 0, 128
    shown = seen(encoded(stored, kind, icc_profile=profile(1.8, PROPHOTO), lossless=True))[0]
    assert np.abs(shown - colours.astype(int)).max() <= 4


def test_palette_and_grey_files_go_through_their_profiles():
    greys = np.arange(100, 250, dtype=np.uint8)[None]
    stored = Image.fromarray(np.rint(255 * linear(greys)).astype(np.uint8))
    for image, icc in ((stored, profile(1)), (stored.convert("P"), profile(1, SRGB))):
        assert np.abs(seen(encoded(image, icc_profile=icc))[0][..., 1] - greys.astype(int)).max() <= 2


@pytest.mark.parametrize(
    "icc", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"nonsense", profile(1)], ids=len
)
def test_an_srgb_damaged_or_unfitting_profile_changes_nothing(icc):
    assert np.array_equal(seen(encoded(PICTURE, icc_profile=icc))[0], PICTURE)


def with_gamma(png, gamma, before=b"IDAT"):
    return with_chunk(png, chunk(b"gAMA", struct.pack(">I", round(gamma * 100_000))), before)


@pytest.mark.parametrize("gamma", [1, 0.25, 0.023])
def test_a_pngs_gamma_is_applied(gamma):
    greys = np.arange(120, 256, 15, dtype=np.uint8)[None]
    stored = encoded(np.rint(255 * linear(greys) ** gamma).astype(np.uint8))
    for data in (stored, with_chunk(stored, chunk(b"tEXt", b"a\0b", damaged=True))):
        assert np.abs(seen(with_gamma(data, gamma))[0][..., 0] - greys.astype(int)).max() <= 2 + 0.2 / gamma


def test_a_gamma_that_browsers_ignore_changes_nothing():
    overridden = with_gamma(with_chunk(PNG, chunk(b"sRGB", b"\0")), 1)
    for data in (with_gamma(PNG, 1 / 2.2), with_gamma(PNG, 0), with_gamma(PNG, 1, b"IEND"), overridden):
        assert np.array_equal(seen(data)[0], PICTURE)
