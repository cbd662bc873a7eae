"""A strict stand-in for `tensorrt`, which computes real results with ONNX Runtime on the stand-in driver's memory.

Every name without an underscore is checked against the real bindings, in `test_bindings.py`. The classes have slots,
so the product can use no other.
"""

import enum
import json
import shutil
import tempfile
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hcedge.backends.ort import open_session
from tests.standins.driver import Driver, require

__version__ = "10.3.0"

_TYPES = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(float)": np.float32}
_SCRATCH = 4096


@dataclass
class _World:
    """What a test can watch and break."""

    driver: Driver = field(default_factory=Driver)
    builds: list = field(default_factory=list)
    objects: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    generation: int = 0
    errors: dict = field(default_factory=dict)
    distort: object = None
    """Takes a graph's name and its result, and returns a wrong result."""
    folder: Path = None
    """Where a plan's copy of its graph goes. A real plan holds the weights itself."""
    runs: list = field(default_factory=list)
    """The graph, the profile and the input shapes of every run."""
    compiled: list = field(default_factory=list)
    """The kernels that TensorRT-RTX compiled at run time."""


_world = _World()


def _fails(step, logger):
    if step in _world.errors:
        logger.log(ILogger.Severity.ERROR, _world.errors[step])
    return step in _world.errors


def _compute(name, session, shapes, addresses):
    """Run a real session on the stand-in driver's memory."""
    memory = _world.driver._array
    inputs = {v.name: memory(addresses[v.name], _TYPES[v.type], shapes[v.name]) for v in session.get_inputs()}
    for value, result in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        target = memory(addresses[value.name], result.dtype, result.shape)
        target[:] = _world.distort(name, result) if _world.distort else result


def _start(logger):
    if _fails("start", logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")
    return logger


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 1


class BuilderFlag(enum.IntEnum):
    TF32 = 6


class MemoryPoolType(enum.IntEnum):
    WORKSPACE = 0


class ExecutionContextAllocationStrategy(enum.IntEnum):
    USER_MANAGED = 2


class ILogger:
    class Severity(enum.IntEnum):
        ERROR = 1
        WARNING = 2

    def log(self, severity, msg):
        require(False, "log must be overridden")


class IOptimizationProfile:
    __slots__ = ("_shapes",)

    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        require(all(0 <= a <= b <= c for a, b, c in zip(min, opt, max, strict=True)), "min <= opt <= max")
        self._shapes[input] = (min, max)


class IBuilderConfig:
    __slots__ = ("_profiles", "_tf32", "_workspace", "max_aux_streams")

    def __init__(self):
        self._tf32, self._profiles = True, []

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def clear_flag(self, flag):
        self._tf32 = flag != BuilderFlag.TF32


class _Network(dict):
    num_layers = 0  # `test_turing.py` checks the code that reads layers, with the real builder.


class Builder:
    __slots__ = ("_logger",)

    def __init__(self, logger):
        _world.driver._require_context()
        self._logger = _start(logger)

    def create_network(self, flags):
        require(flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED, "the network must be strongly typed")
        return _Network()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        if _fails("build", self._logger):
            return None
        require(not config._tf32, "TF32 would round the FP32 parts")
        inputs = open_session(Path(network["graph"])).get_inputs()
        for profile in config._profiles:
            require({value.name for value in inputs} == set(profile), "every dynamic input needs a profile")
            for value, shape in ((each, shape) for each in inputs for shape in profile[each.name]):
                fits = (not isinstance(dim, int) or dim == size for dim, size in zip(value.shape, shape, strict=True))
                require(all(fits), "a profile must keep the fixed dimensions")
        _world.builds.append((Path(network["graph"]).stem, config._workspace))
        time.sleep(0.01)
        graph = Path(network["graph"])
        copy = shutil.copytree(graph.parent, tempfile.mkdtemp(dir=_world.folder), dirs_exist_ok=True)
        plan = {"graph": f"{copy}/{graph.name}", "profiles": config._profiles, "generation": _world.generation}
        return json.dumps(plan).encode()


class OnnxParser:
    __slots__ = ("_network", "num_errors")

    def __init__(self, network, logger):
        self._network, self.num_errors = network, int("parse" in _world.errors)

    def parse_from_file(self, model):
        require(isinstance(model, str), "the path is a str")
        self._network["graph"] = model
        return not self.num_errors

    def get_error(self, index):
        return _world.errors["parse"]


class Runtime:
    __slots__ = ("__weakref__", "_logger")

    def __init__(self, logger):
        _world.driver._require_context()
        self._logger = _start(logger)
        _world.objects.add(self)

    def deserialize_cuda_engine(self, serialized_engine):
        _world.driver._require_context()
        plan = json.loads(serialized_engine)
        if _fails("load", self._logger) or plan["generation"] != _world.generation:
            return None
        engine = self._new_engine()
        engine._runtime, engine._plan, engine._session = weakref.ref(self), plan, open_session(Path(plan["graph"]), 1)
        engine.device_memory_size_v2 = _SCRATCH
        _world.objects.add(engine)
        return engine

    def _new_engine(self):
        return ICudaEngine()


class ICudaEngine:
    __slots__ = ("__weakref__", "_plan", "_runtime", "_session", "device_memory_size_v2")

    def create_execution_context(self, strategy):
        return self._set_up(IExecutionContext(), strategy)

    def _set_up(self, context, strategy):
        require(strategy == ExecutionContextAllocationStrategy.USER_MANAGED, "contexts must share their scratch memory")
        context._profile = 0
        context._engine, context._shapes, context._addresses = weakref.ref(self), {}, {}
        context._scratch = context._warm = context._captured = None
        _world.objects.add(context)
        return context


class IExecutionContext:
    __slots__ = ("__weakref__", "_addresses", "_captured", "_engine", "_profile", "_scratch", "_shapes", "_warm")

    def set_optimization_profile_async(self, profile_index, stream_handle):
        require(not self._shapes and stream_handle in _world.driver._streams, "a profile is chosen before the shapes")
        if _fails("profile", self._engine()._runtime()._logger) or profile_index >= len(
            self._engine()._plan["profiles"]
        ):
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = profile_index
        return True

    def set_device_memory(self, memory, size):
        require(memory % 256 == 0 and size >= _SCRATCH, "scratch memory must be aligned and large enough")
        _world.driver._memory(memory, size)
        self._scratch = memory

    def set_input_shape(self, name, shape):
        require(not self._captured, "a captured context's shapes must not change")
        require(all(type(size) is int for size in shape), "dimensions are Python integers")
        self._shapes[name], self._warm = shape, False
        smallest, largest = self._engine()._plan["profiles"][self._profile][name]
        return all(a <= b <= c for a, b, c in zip(smallest, shape, largest, strict=True))

    def set_tensor_address(self, name, memory):
        require(not self._captured, "a captured context's addresses must not change")
        require(type(memory) is int and memory % 256 == 0, "an address is an integer aligned to 256 bytes")
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        driver, engine = _world.driver, self._engine()
        driver._require_context()
        require(type(stream_handle) is int, "the stream is passed as an integer")
        require(engine is not None and engine._runtime() is not None, "the engine and runtime must outlive a context")
        session, logger = engine._session, engine._runtime()._logger
        names = {value.name for value in (*session.get_inputs(), *session.get_outputs())}
        require(set(self._addresses) == names and self._scratch, "every tensor and the scratch memory need an address")
        stream = driver._streams[stream_handle]
        if stream.recording is not None:
            require(self._warm, "a context must run once after its shapes change before it is captured")
            if _fails("capture", logger):
                stream.spoilt = True
                return False
            self._captured = True
        if _fails("run", logger):
            return False
        self._warm = True
        shapes, addresses, context = dict(self._shapes), dict(self._addresses), weakref.ref(self)

        name, profile = Path(engine._plan["graph"]).stem, self._profile

        def work():
            require(context() is not None, "a context must outlive its work and its graph")
            _world.runs.append((name, profile, *shapes.values()))
            _compute(name, session, shapes, addresses)

        with driver._lock:
            driver._enqueue(stream_handle, work, {*addresses.values(), self._scratch})
        return True
