"""Engines on disk. They are tied to a GPU and a TensorRT version, so they live in a cache and not in the bundle."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from hcedge.backends import EngineOptions
from hcedge.backends.trt.library import Library, Profile, Shape
from hcedge.bundle.graphs import Signature, Tensor
from hcedge.bundle.index import Variant
from hcedge.host.files import write_whole
from hcedge.host.machine import cache_folder
from hcedge.host.progress import log


class _Record(msgspec.Struct):
    """What stands beside a plan. The plan itself is raw, so trtexec, Triton and DeepStream can read it."""

    built_for: str
    sha256: str
    verified: bool


@dataclass(frozen=True)
class Engine:
    """One graph's place in the cache."""

    library: Library
    graph: Path
    signature: Signature
    max_batch: int
    workspace_megabytes: int
    gpu_name: str
    checksums: str

    def shapes(self, tensor: Tensor) -> tuple[Shape, Shape, Shape]:
        """Return a tensor's smallest shape, the shape to tune for, and its largest."""
        axes = {name: (axis.smallest, axis.typical, axis.buckets[-1]) for name, axis in self.signature.axes.items()}
        sizes = (axes[size] if isinstance(size, str) else (size,) * 3 for size in tensor.row_shape)
        smallest, tuned, largest = zip((1, (self.max_batch + 1) // 2, self.max_batch), *sizes, strict=True)
        return smallest, tuned, largest

    @property
    def profile(self) -> Profile:
        return {name: self.shapes(tensor) for name, tensor in self.signature.inputs.items()}

    @property
    def built_for(self) -> str:
        gpu = "any GPU" if self.library.portable else self.gpu_name
        return f"{self.library.name}; {gpu}; {self.profile}; {self.checksums}"

    @property
    def path(self) -> Path:
        key = hashlib.sha256(self.built_for.encode()).hexdigest()[:20]
        return cache_folder() / "engines" / f"{self.graph.stem}-{key}.engine"

    @property
    def verified(self) -> bool:
        record = self._record()
        return record is not None and record.verified

    def plan(self, *, unusable: bytes | None = None) -> bytes:
        """The cached plan. It is built first if it is missing, damaged, or the same as `unusable`."""
        if (plan := self._read()) is not None and plan != unusable:
            return plan
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        with self._lock():
            plan = self._read()  # another process may have built it meanwhile
            return self._build() if plan is None or plan == unusable else plan

    def mark(self, *, verified: bool) -> None:
        record = self._record()
        if record and record.verified != verified:
            with suppress(OSError), self._lock():  # a read-only cache still serves
                self._write_record(msgspec.structs.replace(self._record() or record, verified=verified))

    def _lock(self) -> FileLock:
        """One lock for all engines: two builds at once could exhaust a Jetson's memory."""
        return FileLock(self.path.with_name("build.lock"))

    def _build(self) -> bytes:
        cause = "The cached one is damaged or foreign" if self.path.exists() else "This is done once"
        log.warning("Building a %s engine for %s, which can take minutes. %s", self.library.name, self.graph, cause)
        plan = bytes(self.library.build(self.graph, self.profile, self.workspace_megabytes))
        write_whole(self.path, plan)
        self._write_record(_Record(self.built_for, hashlib.sha256(plan).hexdigest(), verified=False))
        return plan

    def _read(self) -> bytes | None:
        record = self._record()
        if record is None or record.built_for != self.built_for or not self.path.is_file():
            return None
        plan = self.path.read_bytes()
        return plan if hashlib.sha256(plan).hexdigest() == record.sha256 else None

    def _record(self) -> _Record | None:
        try:
            return msgspec.json.decode(self.path.with_suffix(".json").read_bytes(), type=_Record)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None

    def _write_record(self, record: _Record) -> None:
        write_whole(self.path.with_suffix(".json"), msgspec.json.encode(record))


def variant_engines(
    folder: Path, variant: Variant, library: Library, gpu_name: str, options: EngineOptions
) -> dict[str, Engine]:
    """The engine of each of a variant's graphs, built or not."""
    return {
        name: Engine(
            library,
            folder / graph.onnx.path,
            graph.signature,
            options.max_batch or 8,
            options.workspace_megabytes,
            gpu_name,
            f"graph {graph.onnx.sha256}; weights {graph.weights.sha256}",
        )
        for name, graph in variant.graphs.items()
    }
