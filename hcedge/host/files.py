"""Writing a file so that it appears whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hcedge.errors import HcedgeError


def check_free(path: Path, *, overwrite: bool) -> None:
    """To be called before the long work."""
    if not path.parent.is_dir():
        raise HcedgeError(f"there is no folder {path.parent} to write {path.name} in")
    if path.exists() and not path.is_file():
        raise HcedgeError(f"{path} is not a regular file: choose another name")
    if path.exists() and not overwrite:
        raise HcedgeError(f"{path} exists: choose another name, or pass --overwrite")


def write_whole(path: Path, data: bytes) -> None:
    with whole_file(path) as file:
        file.write(data)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Give a file to fill, which becomes `path` if the block ends without an error."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
