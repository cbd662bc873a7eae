"""Finding TensorRT, hearing its errors, and building an engine with it."""

import importlib
import re
from collections import deque
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hcedge.backends.trt.gpu import OUT_OF_MEMORY
from hcedge.errors import DeviceError, OutOfMemoryError, UnavailableError, install_command
from hcedge.host.progress import log

Shape = tuple[int, ...]
Profile = Mapping[str, tuple[Shape, Shape, Shape]]
"""For each input: its smallest shape, the shape to tune for, and its largest."""


def installed_module() -> str:
    for name in ("tensorrt", "tensorrt_rtx"):
        if find_spec(name):
            return name
    raise UnavailableError(
        f"TensorRT is not installed: {install_command('tensorrt')}, or use the extra tensorrt-rtx for an RTX card. "
        "On a Jetson it comes from apt, and the venv needs --system-site-packages"
    )


@cache  # TensorRT keeps the first logger that it is given for the life of the process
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
        """Whether engines are built with no GPU, for every GPU that the library supports."""
        self.name = f"TensorRT{'-RTX' if self.portable else ''} {trt.__version__}"
        errors = self._errors = deque[str](maxlen=5)

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                elif int(severity) == int(trt.ILogger.Severity.WARNING):
                    log.debug("TensorRT: %s", message)

        self.logger = Logger()

    def checked(self, result: Any, step: str) -> Any:
        """TensorRT fails by returning None or False, and tells its logger why."""
        causes = " | ".join(self._errors.copy())
        self._errors.clear()
        if result is not None and result is not False:
            return result
        memory = re.search(r"out ?of ?memory|insufficient (memory|workspace)", causes, re.IGNORECASE)
        raise (OutOfMemoryError if memory else DeviceError)(
            f"{self.name} cannot {step}: {causes or 'no reason given'}" + f". {OUT_OF_MEMORY}" * bool(memory)
        )

    def build(self, graph: Path, profile: Profile, workspace_megabytes: int) -> memoryview:
        """The plan of a strongly typed engine: every precision is the graph's own, and TensorRT chooses none."""
        trt = self.trt
        builder = trt.Builder(self.logger)
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self.checked(builder.create_network(flags), "create a network")
        parser = trt.OnnxParser(network, self.logger)
        parsed = parser.parse_from_file(str(graph))
        self._errors.extend(str(parser.get_error(index)) for index in range(parser.num_errors))
        self.checked(parsed, f"read {graph}")
        shapes = builder.create_optimization_profile()
        for name, (smallest, tuned, largest) in profile.items():
            shapes.set_shape(name, smallest, tuned, largest)
        config = builder.create_builder_config()
        self.checked(config.add_optimization_profile(shapes) >= 0, f"take the shapes {dict(profile)}")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_megabytes << 20)
        config.clear_flag(trt.BuilderFlag.TF32)  # what the graph keeps in FP32 must be FP32
        config.max_aux_streams = 0  # they cost memory, and the towers already run side by side
        return memoryview(self.checked(builder.build_serialized_network(network, config), f"build {graph}"))
