"""A bundle's files, each of which is checked against its checksum before it is used."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import msgspec

from hcedge.bundle.hub import is_within, local_path
from hcedge.errors import BundleError

INDEX = "bundle.json"
CHUNK_BYTES = 1 << 20

# A name is plain and relative. It has no drive, no root and no "..".
_Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class File(msgspec.Struct, frozen=True):
    path: _Name
    size: int
    sha256: str

    @classmethod
    def describe(cls, folder: Path, path: Path) -> "File":
        digest = hashlib.sha256()
        for chunk in _chunks(path):
            digest.update(chunk)
        return cls(path.relative_to(folder).as_posix(), path.stat().st_size, digest.hexdigest())

    def chunks(self, folder: Path) -> Iterator[bytes]:
        """Yield the file's bytes, and raise `BundleError` at the end if they do not have the checksum."""
        path, digest = local_path(folder, self.path), hashlib.sha256()
        if not path.is_file():
            raise BundleError(f"{path} is missing: copy the whole bundle again")
        if not is_within(path, path.parents[self.path.count("/")]):
            raise BundleError(f"{path} is a link out of the bundle: copy the bundle with its links resolved (cp -rL)")
        try:
            for chunk in _chunks(path) if path.stat().st_size == self.size else ():
                digest.update(chunk)
                yield chunk
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error
        if digest.hexdigest() != self.sha256:
            raise BundleError(f"{path} is damaged (its checksum differs from {INDEX}): copy the bundle again")

    def read(self, folder: Path) -> bytes:
        """Return the very bytes that were checked."""
        return b"".join(self.chunks(folder))

    def verify(self, folder: Path) -> Path:
        """Check the file as it is now. It may change afterwards, so use `read` or `chunks` for anything that runs."""
        for _ in self.chunks(folder):
            pass
        return local_path(folder, self.path)


def verify_all(files: Iterable[File], folder: Path) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: file.verify(folder), files))


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
