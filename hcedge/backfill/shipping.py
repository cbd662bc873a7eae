"""Getting a bundle and the known memes to workers that share no disk, by way of Ray's object store."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from hcedge.backends.devices import Request, parse_device
from hcedge.backends.request import CPU_KINDS
from hcedge.bundle.files import INDEX, File
from hcedge.bundle.hub import local_path
from hcedge.bundle.index import Bundle, Variant
from hcedge.errors import DeviceError
from hcedge.host.files import whole_file
from hcedge.host.machine import cache_folder
from hcedge.inference.classifier import Classifier
from hcedge.inference.known import snapshot
from hcedge.inference.known.exchange import summary

_PART_BYTES = 1 << 26
_OWNER_ONLY = 0o700
_SNAPSHOT_SECONDS = 7 * 24 * 3600  # A node keeps a snapshot of known memes until no actor has opened it for this long.


@dataclass(frozen=True)
class Parcel:
    """One file in the object store, in parts that are small enough to hold in memory."""

    file: File
    parts: list["ray.ObjectRef[bytes]"]

    @classmethod
    def put(cls, folder: Path, file: File) -> "Parcel":
        with file.verify(folder).open("rb") as source:
            return cls(file, [ray.put(part) for part in iter(lambda: source.read(_PART_BYTES), b"")])

    def unpack(self, folder: Path) -> Path:
        """Write the file into the folder, unless an intact copy is there."""
        path = folder / self.file.path
        if not path.exists() or File.describe(folder, path) != self.file:
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path) as copy:
                copy.writelines(ray.get(part) for part in self.parts)
        return path


@dataclass(frozen=True)
class Shipment:
    """One variant of a bundle in the object store, and a snapshot of the known memes. Every worker runs the same."""

    bundle: Bundle
    variant: Variant
    device: str
    index: Parcel
    files: list[Parcel]
    known: Parcel | None = None
    known_digest: str = ""

    def open(self, **options: Any) -> Classifier:
        """Return a classifier on this node. The node's workers share one copy of the files in its cache folder."""
        folder = _unpack("bundles", [self.index, *self.files])
        if self.known:
            options["known"] = _unpack("known", [self.known]) / self.known.file.path
            _remove_old_snapshots()
        classifier = Classifier(folder, self.device, self.variant.precision, target=self.variant.target, **options)
        if self.device not in CPU_KINDS and classifier.device in CPU_KINDS:
            classifier.close()
            raise DeviceError("this worker was meant to use a GPU, and cannot: run `hcedge info` on its node")
        return classifier


def ship(
    bundle: str | os.PathLike[str],
    device: str = "cpu",
    precision: str = "auto",
    target: str = "auto",
    *,
    known: str | os.PathLike[str] | None = None,
) -> Shipment:
    """Put what a worker needs in the connected cluster's object store.

    Args:
        device: As for `Classifier`, except that "auto" means a GPU: TensorRT, or else CUDA.
        known: A file of known memes. The workers get its decisions as they are now.
    """
    folder, index, kind = Path(bundle), Bundle.read(bundle), parse_device(device)[0]
    variant = Request(folder, index, precision, target).variants("cuda" if kind == "auto" else kind)[0]
    listing = local_path(folder, INDEX)
    return Shipment(
        index,
        variant,
        kind,
        Parcel.put(folder, File.describe(listing.parent, listing)),
        [Parcel.put(folder, file) for file in (*index.shared_files, *variant.files)],
        *((None, "") if known is None else _put_snapshot(known)),
    )


def _put_snapshot(known: str | os.PathLike[str]) -> tuple[Parcel, str]:
    with tempfile.TemporaryDirectory(prefix="hcedge-") as name:
        snapshot(known, copy := Path(name) / "known.sqlite")
        return Parcel.put(copy.parent, File.describe(copy.parent, copy)), summary(copy)[1]


def _unpack(kind: str, parcels: list[Parcel]) -> Path:
    """Fill a private folder in this node's cache. It is named after the checksum of the first file."""
    folder = cache_folder() / kind / parcels[0].file.sha256[:32]
    folder.mkdir(mode=_OWNER_ONLY, parents=True, exist_ok=True)
    os.utime(folder)
    with FileLock(folder / ".lock"):
        for parcel in parcels:
            parcel.unpack(folder)
    return folder


def _remove_old_snapshots() -> None:
    """Each new decision makes a new snapshot, so a nightly job would otherwise fill the node's disk."""
    for folder in (cache_folder() / "known").iterdir():
        with suppress(FileNotFoundError):  # Another actor on this node was quicker.
            if time.time() - folder.stat().st_mtime > _SNAPSHOT_SECONDS:
                shutil.rmtree(folder)
