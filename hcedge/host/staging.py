"""Writing a folder so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hcedge.errors import HcedgeError
from hcedge.host.files import partial_path, set_aside_path


@contextmanager
def staged_folder(destination: Path, *, marker: str, overwrite: bool) -> Iterator[Path]:
    """Provide a folder to fill, which becomes `destination` if the block ends without an error.

    A destination with anything in it is replaced only on request, and only if it holds `marker`, so that a typing
    mistake cannot destroy a folder that hcedge did not write.
    """
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(destination) as stage:
        _check_replaceable(destination, marker, overwrite)
        stage.mkdir()
        yield stage
        _check_replaceable(destination, marker, overwrite)
        if destination.exists():
            destination.rename(set_aside_path(stage))
        stage.rename(destination)


def _check_replaceable(destination: Path, marker: str, overwrite: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not (destination / marker).is_file():
        raise HcedgeError(
            f"{destination} exists and has no {marker}, so hcedge will not replace it: choose another name"
        )
    if not overwrite:
        raise HcedgeError(f"{destination} exists: choose another name, or pass --overwrite")
