"""Writing a folder so that it appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hcedge.errors import HcedgeError


@contextmanager
def staged_folder(destination: Path, *, marker: str, overwrite: bool) -> Iterator[Path]:
    """Give a folder to fill, which becomes `destination` if the block ends without an error.

    A destination with anything in it is replaced only on request, and only if it holds `marker`: a slip of the
    keyboard must not cost a folder that hcedge did not write.
    """
    destination = destination.resolve()
    _check_replaceable(destination, marker, overwrite)
    stage = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.partial")
    earlier = stage.with_suffix(".earlier")
    stage.mkdir(parents=True)
    try:
        yield stage
        _check_replaceable(destination, marker, overwrite)
        if destination.exists():
            destination.rename(earlier)
        stage.rename(destination)
    finally:
        if earlier.exists() and not destination.exists():
            earlier.rename(destination)
        shutil.rmtree(stage, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)


def _check_replaceable(destination: Path, marker: str, overwrite: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not (destination / marker).is_file():
        raise HcedgeError(
            f"{destination} exists and has no {marker}, so hcedge will not replace it: choose another name"
        )
    if not overwrite:
        raise HcedgeError(f"{destination} exists: choose another name, or pass --overwrite")
