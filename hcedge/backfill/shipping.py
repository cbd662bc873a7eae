"""Getting a bundle to workers that share no disk, by way of Ray's object store."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from hcedge.backends.devices import Request, parse_device
from hcedge.bundle.files import INDEX, File
from hcedge.bundle.index import Bundle, Variant
from hcedge.host.files import whole_file
from hcedge.host.machine import cache_folder
from hcedge.inference.classifier import Classifier

_PART_BYTES = 1 << 26


@dataclass(frozen=True)
class Shipment:
    """One variant of a bundle in the object store. Every worker runs that same variant."""

    bundle: Bundle
    variant: Variant
    device: str
    parts: dict[File, list["ray.ObjectRef[bytes]"]]

    def open(self, **options: Any) -> Classifier:
        """A classifier on this node, whose workers share one copy of the files in its cache folder."""
        (index,) = (file for file in self.parts if file.path == INDEX)
        folder = cache_folder() / "bundles" / index.sha256[:32]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for file, parts in self.parts.items():
                if not (path := folder / file.path).exists() or File.describe(folder, path) != file:
                    path.parent.mkdir(exist_ok=True)
                    with whole_file(path) as copy:
                        copy.writelines(ray.get(part) for part in parts)
        return Classifier(folder, self.device, self.variant.precision, target=self.variant.target, **options)


def ship(
    bundle: str | os.PathLike[str], device: str = "cpu", precision: str = "auto", target: str = "auto"
) -> Shipment:
    """Put what `device` needs in the cluster's object store. "auto" is for GPU workers, on TensorRT or else CUDA."""
    folder, index, kind = Path(bundle), Bundle.read(bundle), parse_device(device)[0]
    variant = Request(folder, index, precision, target).variants("cuda" if kind == "auto" else kind)[0]
    files = [File.describe(folder, folder / INDEX), index.tokenizer, index.probes, *variant.files]
    return Shipment(index, variant, kind, {file: list(_put(file.verify(folder))) for file in files})


def _put(path: Path) -> Iterator["ray.ObjectRef[bytes]"]:
    with path.open("rb") as file:
        while part := file.read(_PART_BYTES):
            yield ray.put(part)
