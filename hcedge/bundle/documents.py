"""Reading and writing the JSON documents that carry a format version: `bundle.json` and `model.json`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hcedge.bundle.hub import local_path
from hcedge.errors import HcedgeError

_Document = TypeVar("_Document", bound=msgspec.Struct)


class _Versioned(msgspec.Struct):
    format_version: int


def read_document(
    path: Path,
    kind: type[_Document],
    version: int,
    error_type: type[HcedgeError],
    upgrades: Mapping[int, Callable[[Any], Any]] | None = None,
) -> _Document:
    """Read a document of this format version or an earlier one. `upgrades` converts those, by their version."""
    try:
        data = local_path(path.parent, path.name, latest=True).read_bytes()
        found = msgspec.json.decode(data, type=_Versioned).format_version
        if found > version:
            raise error_type(f"{path} has format {found}, and this hcedge reads up to {version}: upgrade hcedge")
        if upgrades and found in upgrades:
            return msgspec.convert(upgrades[found](msgspec.json.decode(data)), kind)
        return msgspec.json.decode(data, type=kind)
    except OSError as error:
        raise error_type(f"{path.parent} is not a {path.stem} folder: {path.name}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError, ZeroDivisionError) as error:
        raise error_type(f"{path} is damaged: {error}") from error


def write_document(path: Path, document: msgspec.Struct) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
