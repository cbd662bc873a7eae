"""A strict stand-in for `tensorrt`, which computes real results with ONNX Runtime on the stand-in driver's memory.

Every name without an underscore is checked against the real bindings, in `test_bindings.py`. The classes have slots,
so the product can use no other.
"""

import enum
import json
import math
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


_world = _World()


def _fails(step, logger):
    if step in _world.errors:
        logger.log(ILogger.Severity.ERROR, _world.errors[step])
    return step in _world.errors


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
    __slots__ = ("_profile", "_tf32", "_workspace", "max_aux_streams")

    def __init__(self):
        self._tf32 = True

    def add_optimization_profile(self, profile):
        self._profile = profile._shapes
        return 0

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def clear_flag(self, flag):
        self._tf32 = flag != BuilderFlag.TF32


class Builder:
    __slots__ = ("_logger",)

    def __init__(self, logger):
        _world.driver._require_context()
        self._logger = logger

    def create_network(self, flags):
        require(flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED, "the network must be strongly typed")
        return {}

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        if _fails("build", self._logger):
            return None
        require(not config._tf32, "TF32 would round the FP32 parts")
        inputs = open_session(Path(network["graph"])).get_inputs()
        require({value.name for value in inputs} == set(config._profile), "every dynamic input needs a profile")
        for value in inputs:
            for shape in config._profile[value.name]:
                fits = (isinstance(dim, str) or dim == size for dim, size in zip(value.shape, shape, strict=True))
                require(all(fits), "a profile must keep the fixed dimensions")
        _world.builds.append((Path(network["graph"]).stem, config._workspace))
        time.sleep(0.01)
        plan = {"graph": network["graph"], "profile": config._profile, "generation": _world.generation}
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
        self._logger = logger
        _world.objects.add(self)

    def deserialize_cuda_engine(self, serialized_engine):
        _world.driver._require_context()
        plan = json.loads(serialized_engine)
        if _fails("load", self._logger) or plan["generation"] != _world.generation:
            return None
        engine = ICudaEngine()
        engine._runtime, engine._profile, engine._session = (
            weakref.ref(self),
            plan["profile"],
            open_session(Path(plan["graph"])),
        )
        engine.device_memory_size_v2 = _SCRATCH
        _world.objects.add(engine)
        return engine


class ICudaEngine:
    __slots__ = ("__weakref__", "_profile", "_runtime", "_session", "device_memory_size_v2")

    def get_tensor_shape(self, name):
        (output,) = (value for value in self._session.get_outputs() if value.name == name)
        return (-1, *output.shape[1:])

    def create_execution_context(self, strategy):
        require(strategy == ExecutionContextAllocationStrategy.USER_MANAGED, "contexts must share their scratch memory")
        context = IExecutionContext()
        context._engine, context._shapes, context._addresses = weakref.ref(self), {}, {}
        context._scratch = context._warm = context._captured = None
        _world.objects.add(context)
        return context


class IExecutionContext:
    __slots__ = ("__weakref__", "_addresses", "_captured", "_engine", "_scratch", "_shapes", "_warm")

    def set_device_memory(self, memory, size):
        require(memory % 256 == 0 and size >= _SCRATCH, "scratch memory must be aligned and large enough")
        _world.driver._memory(memory, size)
        self._scratch = memory

    def set_input_shape(self, name, shape):
        require(not self._captured, "a captured context's shapes must not change")
        require(all(type(size) is int for size in shape), "dimensions are Python integers")
        self._shapes[name], self._warm = shape, False
        smallest, largest = self._engine()._profile[name]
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

        def tensor(value, shape):
            dtype = np.dtype(_TYPES[value.type])
            return driver._memory(addresses[value.name], math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

        def work():
            require(context() is not None, "a context must outlive its work and its graph")
            (result,) = session.run(
                None, {value.name: tensor(value, shapes[value.name]) for value in session.get_inputs()}
            )
            tensor(session.get_outputs()[0], result.shape)[:] = _world.distort(result) if _world.distort else result

        driver._enqueue(stream_handle, work, {*addresses.values(), self._scratch})
        return True
