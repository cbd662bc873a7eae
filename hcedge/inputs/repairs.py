"""Rewriting files that browsers show and Pillow refuses. No repair touches the coded pixels."""

import struct
import zlib

from PIL import PngImagePlugin

_PNG_SIGNATURE_BYTES = 8
_PNG_CHUNK_OVERHEAD = 12  # A length, a name and a checksum surround the body.
_MAX_PNG_CHUNKS = 100_000
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
_APPEARANCE_CHUNKS = (b"tRNS", b"eXIf", b"iCCP", b"gAMA", b"sRGB")
_FIXED_BYTES = {b"gAMA": 4, b"sRGB": 1}
_IPMA_HEADER = struct.Struct(">I4s4sI")  # The box's size, its name, its version and flags, and its number of entries.


def _drop_optional_chunks(data: bytes) -> bytes:
    """Keep only the chunks that hold pixels, and those that change their appearance and are sound."""
    kept, position = [data[:_PNG_SIGNATURE_BYTES]], _PNG_SIGNATURE_BYTES
    for _ in range(_MAX_PNG_CHUNKS):
        end = position + _PNG_CHUNK_OVERHEAD + int.from_bytes(data[position : position + 4], "big")
        chunk, position = data[position:end], end
        name = chunk[4:8]
        if name in _PIXEL_CHUNKS or (name in _APPEARANCE_CHUNKS and _is_sound(name, chunk[8:-4], chunk[-4:])):
            kept.append(chunk)
        if name == b"IEND" or position >= len(data):
            return b"".join(kept)
    return data


def _is_sound(name: bytes, body: bytes, checksum: bytes) -> bool:
    if zlib.crc32(name + body) != int.from_bytes(checksum, "big"):
        return False
    if name != b"iCCP":
        return len(body) == _FIXED_BYTES.get(name, len(body))
    _, _, rest = body.partition(b"\0")  # The profile's name is followed by the compression method, which must be 0.
    inflater = zlib.decompressobj()
    try:
        inflater.decompress(rest[1:], PngImagePlugin.MAX_TEXT_CHUNK)
    except zlib.error:
        return False
    return rest.startswith(b"\0") and inflater.eof


def _merge_property_boxes(data: bytes) -> bytes:
    """Merge the two `ipma` boxes that early versions of libavif wrote for an image with alpha, and it now refuses.

    The merged box is padded to the size of both, so every offset in the file stays right.
    """
    first = data.find(b"ipma") - 4
    try:
        first_size, name, flags, first_count = _IPMA_HEADER.unpack_from(data, max(first, 0))
        second_size, second_name, second_flags, second_count = _IPMA_HEADER.unpack_from(data, first + first_size)
        header = _IPMA_HEADER.pack(first_size + second_size, name, flags, first_count + second_count)
    except struct.error:
        return data
    if (name, second_name, second_flags) != (b"ipma", b"ipma", flags):
        return data
    second, end = first + first_size, first + first_size + second_size
    entries = data[first + len(header) : second] + data[second + len(header) : end]
    return data[:first] + header + entries + bytes(len(header)) + data[end:]


# Each returns the file without the faults that are known for its format, or unchanged if it has none.
REPAIRS = {"PNG": _drop_optional_chunks, "AVIF": _merge_property_boxes}
