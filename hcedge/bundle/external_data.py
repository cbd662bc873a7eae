"""Finding the files that loading an ONNX graph would read. The runtime has no ONNX library, so this reads protobuf."""

from collections.abc import Iterator

_KEY = b"location"
_KEY_FIELD, _VALUE_FIELD = 1, 2
_VARINT, _LENGTH_DELIMITED = 0, 2  # These and the keys below are protobuf's wire types.
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def weight_locations(message: bytes) -> Iterator[bytes]:
    """Yield the value of every entry whose key is "location", at any depth. A malformed message is a `ValueError`."""
    fields = list(_nested_fields(message))
    if (_KEY_FIELD, _KEY) in fields:
        yield from (value for number, value in fields if number == _VALUE_FIELD)
    for _, value in fields:
        if _KEY in value and value != _KEY:
            yield from weight_locations(value)


def _nested_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the bytes of each length-delimited field, which is a nested message or a string."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for count, byte in enumerate(message[position : position + _LONGEST_VARINT]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                position += count + 1
                return value
        raise ValueError("it is not a protobuf message")

    while position < len(message):
        number, kind = divmod(varint(), 8)
        if kind == _VARINT:
            varint()
        elif kind == _LENGTH_DELIMITED:
            size = varint()
            yield number, message[position : position + size]
            position += size
        elif kind in _FIXED_SIZES:
            position += _FIXED_SIZES[kind]
        else:
            raise ValueError("it is not a protobuf message")
