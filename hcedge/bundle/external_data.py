"""Finding the files that an ONNX graph would make its loader read, with no ONNX library at hand."""

from collections.abc import Iterator

_KEY = b"location"
_KEY_FIELD, _VALUE_FIELD = 1, 2
_FIXED_SIZES = {1: 8, 5: 4}


def weight_locations(message: bytes) -> Iterator[bytes]:
    """The value of every protobuf entry whose key is "location", however deep. Raises `ValueError` if malformed."""
    fields = list(_nested_fields(message))
    if (_KEY_FIELD, _KEY) in fields:
        yield from (value for number, value in fields if number == _VALUE_FIELD)
    for _, value in fields:
        if _KEY in value and value != _KEY:
            yield from weight_locations(value)


def _nested_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and bytes of each field that has a length: messages and strings."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for count, byte in enumerate(message[position : position + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                position += count + 1
                return value
        raise ValueError("it is not a protobuf message")

    while position < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            varint()
        elif kind == 2:
            size = varint()
            yield number, message[position : position + size]
            position += size
        elif kind in _FIXED_SIZES:
            position += _FIXED_SIZES[kind]
        else:
            raise ValueError("it is not a protobuf message")
