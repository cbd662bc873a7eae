"""Engines on disk. They are tied to a GPU and a TensorRT version, so they live in a cache and not in the bundle."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from hcedge.backends.batching import batch_buckets
from hcedge.backends.gpu.driver import SMALL_BATCH, Gpu
from hcedge.backends.request import Request
from hcedge.backends.trt.library import Library, Profile
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Variant
from hcedge.host.files import write_whole
from hcedge.host.machine import cache_folder
from hcedge.host.progress import log


class _Record(msgspec.Struct):
    """The JSON file beside a plan. The plan itself is raw, so trtexec, Triton and DeepStream can read it."""

    built_for: str
    sha256: str


@dataclass(frozen=True)
class Engine:
    """One graph's place in the cache. With no `gpu`, it is TensorRT-RTX's engine for Ampere and later cards."""

    library: Library
    graph: GraphFile
    max_batch: int
    workspace_megabytes: int
    gpu: Gpu | None
    checksums: str

    @property
    def profiles(self) -> list[Profile]:
        """Kernels that suit a large batch are slow on one meme, so batches above `SMALL_BATCH` get their own."""
        sizes = batch_buckets(self.graph.signature, self.max_batch)
        small = min(sizes[-1], SMALL_BATCH)
        ranges = [(1, (small + 1) // 2, small)]
        if large := [size for size in sizes if size > small]:
            ranges.append((large[0], large[-1], large[-1]))
        return list(map(self._profile, ranges))

    def _profile(self, rows: tuple[int, int, int]) -> Profile:
        axes = self.graph.signature.axes
        smallest = {name: axis.smallest for name, axis in axes.items()}
        typical = {name: axis.typical for name, axis in axes.items()}
        largest = {name: axis.buckets[-1] for name, axis in axes.items()}
        return {
            name: (tensor.shape(rows[0], smallest), tensor.shape(rows[1], typical), tensor.shape(rows[2], largest))
            for name, tensor in self.graph.signature.inputs.items()
        }

    @property
    def built_for(self) -> str:
        gpu = self.gpu.name if self.gpu else "Ampere and later"
        return "; ".join([self.library.name, gpu, *map(str, self.profiles), self.checksums])

    @property
    def path(self) -> Path:
        key = hashlib.sha256(self.built_for.encode()).hexdigest()[:20]
        return cache_folder() / "engines" / f"{self.graph.source.stem}-{key}.engine"

    @property
    def is_cached(self) -> bool:
        return self._record() is not None and self.path.is_file()

    def plan(self, *, unusable: bytes | None = None) -> bytes:
        """Return the cached plan. It is built first if it is missing, damaged, or the same as `unusable`."""
        if (plan := self._read()) is not None and plan != unusable:
            return plan
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        # All engines share one lock, because two builds at once could exhaust a Jetson's memory.
        with FileLock(self.path.with_name("build.lock")):
            plan = self._read()  # Another process may have built it meanwhile.
            return self._build() if plan is None or plan == unusable else plan

    def _build(self) -> bytes:
        cause = "The cached one is damaged or foreign" if self.path.exists() else "This is done once"
        log.warning(
            "Building a %s engine for %s, which can take minutes. %s", self.library.name, self.graph.source, cause
        )
        plan = bytes(self.library.build(self.graph.path, self.profiles, self.workspace_megabytes, self.gpu))
        write_whole(self.path, plan)
        record = _Record(self.built_for, hashlib.sha256(plan).hexdigest())
        write_whole(self.path.with_suffix(".json"), msgspec.json.encode(record))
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


def variant_engines(
    request: Request, variant: Variant, library: Library, gpu: Gpu | None, max_batch: int | None
) -> dict[str, Engine]:
    """Return the engine of each of a variant's graphs, whether it is built or not.

    Engines that TensorRT-RTX built ahead, on a machine with no GPU, come before any that would be built for this one.
    """
    if gpu and library.runs_portable_engines(gpu):
        ahead = variant_engines(request, variant, library, None, request.engine_options.max_batch)
        if all(engine.is_cached for engine in ahead.values()):
            return ahead
    return {
        name: Engine(
            library,
            graph.open(request.folder),
            max_batch or SMALL_BATCH,
            request.engine_options.workspace_megabytes,
            gpu,
            f"graph {graph.onnx.sha256}; weights {graph.weights.sha256}",
        )
        for name, graph in variant.graphs.items()
    }
