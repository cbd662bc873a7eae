"""A bundle's files, each of which is checked against its checksum before it is used."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import msgspec

from hcedge.errors import BundleError

INDEX = "bundle.json"

# Plain relative names only: no drive, no root and no "..".
_Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class File(msgspec.Struct, frozen=True):
    path: _Name
    size: int
    sha256: str

    @classmethod
    def describe(cls, folder: Path, path: Path) -> "File":
        return cls(path.relative_to(folder).as_posix(), path.stat().st_size, _sha256(path))

    def verify(self, folder: Path) -> Path:
        path = folder / self.path
        if not path.is_file():
            raise BundleError(f"{path} is missing: copy the whole bundle again")
        if not path.resolve().is_relative_to(folder.resolve()):
            raise BundleError(f"{path} is a link out of the bundle: copy the bundle with its links resolved (cp -rL)")
        if path.stat().st_size != self.size or _sha256(path) != self.sha256:
            raise BundleError(f"{path} is damaged (its checksum differs from {INDEX}): copy the bundle again")
        return path


def verify_all(files: Iterable[File], folder: Path) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: file.verify(folder), files))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
