"""Finding TensorRT, hearing its errors, and building an engine with it."""

import importlib
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hcedge.backends.gpu.driver import OUT_OF_MEMORY, Gpu, UnusableGpuError
from hcedge.backends.trt.turing import expand_fp32_products
from hcedge.bundle.graphs import Shape
from hcedge.errors import DeviceError, OutOfMemoryError, UnavailableError, install_command
from hcedge.host.progress import log

Profile = Mapping[str, tuple[Shape, Shape, Shape]]
"""For each input: its smallest shape, the shape to tune for, and its largest."""

_TURING = "75"
_CUDA_MAJORS = (12, 13)


def installed_module() -> str:
    for name in ("tensorrt", "tensorrt_rtx"):
        if find_spec(name):
            return name
    raise UnavailableError(
        f"TensorRT is not installed: {install_command('tensorrt')}, or use the extra tensorrt-rtx for an RTX card. "
        "On a Jetson it comes from apt, and the venv needs --system-site-packages"
    )


def require_driver(module: str, gpu: Gpu) -> None:
    """Refuse a wheel that the driver is too old for. TensorRT from apt has no such wheel, and comes with its driver."""
    if majors := [major for major in _CUDA_MAJORS if any(distributions(name=f"{module}_cu{major}_libs"))]:
        wheels = " ".join(f"{module}{suffix}" for suffix in ("", "_cu13", "_cu13_libs", "_cu13_bindings"))
        gpu.require_driver(
            module, min(majors), f"run `pip uninstall -y {wheels}`, then {install_command('tensorrt-cu12')}"
        )


@cache  # TensorRT keeps the first logger that it is given for the life of the process.
def load_library() -> "Library":
    name = installed_module()
    try:
        library = Library(importlib.import_module(name))
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{name} is installed but does not load: {error}") from error
    if not library.portable and tuple(map(int, library.trt.__version__.split(".")[:2])) < (10, 3):
        raise UnavailableError(f"{library.name} is too old: hcedge needs 10.3, which JetPack 6.1 and later have")
    return library


class Library:
    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.portable = trt.__name__ == "tensorrt_rtx"
        """Whether this is TensorRT-RTX, which can build with no GPU and compiles its kernels at run time."""
        self.name = f"TensorRT{'-RTX' if self.portable else ''} {trt.__version__}"
        errors = self._errors = deque[str](maxlen=5)

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                elif int(severity) == int(trt.ILogger.Severity.WARNING):
                    log.debug("TensorRT: %s", message)

        self.logger = Logger()

    def require_support(self, gpu: Gpu) -> None:
        if self.portable and self._target(gpu) is None:
            raise UnusableGpuError(
                f"{self.name} does not support {gpu.name}. For plain TensorRT, {install_command('tensorrt')}"
            )

    def runs_portable_engines(self, gpu: Gpu) -> bool:
        """Whether an engine that was built with no GPU can run on this one."""
        return self.portable and gpu.capability != _TURING

    def create(self, kind: str) -> Any:
        """Return a `Builder` or a `Runtime`."""
        with self.raising("start"):
            return getattr(self.trt, kind)(self.logger)

    @contextmanager
    def raising(self, step: str) -> Iterator[None]:
        """Give the logger's reason for a call that the bindings fail with a bare error, and not with None or False."""
        try:
            yield
        except (RuntimeError, TypeError, ValueError) as error:
            self._errors.append(str(error))
            self.checked(None, step)

    def checked(self, result: Any, step: str) -> Any:
        """Raise if a call failed. TensorRT fails by returning None or False, and tells its logger why."""
        causes = " | ".join(self._errors.copy())
        self._errors.clear()
        if result is not None and result is not False:
            return result
        memory = re.search(r"out ?of ?memory|insufficient (memory|workspace)", causes, re.IGNORECASE)
        raise (OutOfMemoryError if memory else DeviceError)(
            f"{self.name} cannot {step}: {causes or 'no reason given'}" + f". {OUT_OF_MEMORY}" * bool(memory)
        )

    def build(self, graph: Path, profiles: Sequence[Profile], workspace_megabytes: int, gpu: Gpu | None) -> memoryview:
        """Return the plan of a strongly typed engine. Every precision is the graph's own, and TensorRT chooses none."""
        trt, builder = self.trt, self.create("Builder")
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self.checked(builder.create_network(flags), "create a network")
        parser = trt.OnnxParser(network, self.logger)
        parsed = parser.parse_from_file(str(graph))
        self._errors.extend(str(parser.get_error(index)) for index in range(parser.num_errors))
        self.checked(parsed, f"read {graph.name}")
        if self.portable and gpu and gpu.capability == _TURING:
            expand_fp32_products(trt, network)
        config = builder.create_builder_config()
        for profile in profiles:
            shapes = builder.create_optimization_profile()
            for name, (smallest, tuned, largest) in profile.items():
                with self.raising(f"take the shapes of {name}"):
                    shapes.set_shape(name, smallest, tuned, largest)
            self.checked(config.add_optimization_profile(shapes) >= 0, f"take the shapes {dict(profile)}")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_megabytes << 20)
        config.clear_flag(trt.BuilderFlag.TF32)  # What the graph keeps in FP32 must be FP32.
        config.max_aux_streams = 0  # They cost memory, and the towers already run side by side.
        if self.portable:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # A CUDA graph cannot capture its own allocations.
            if gpu:
                config.num_compute_capabilities = 1
                self.checked(config.set_compute_capability(self._target(gpu), 0), f"build for {gpu.name}")
        return memoryview(self.checked(builder.build_serialized_network(network, config), f"build {graph.name}"))

    def _target(self, gpu: Gpu) -> Any:
        return getattr(self.trt.ComputeCapability, f"SM{gpu.capability}", None)
