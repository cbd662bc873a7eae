"""A strict stand-in for `tensorrt_rtx`. It adds that library's own rules to the stand-in for `tensorrt`."""

import enum
import json

from tests.standins import tensorrt as _plain
from tests.standins.driver import require
from tests.standins.tensorrt import (  # noqa: F401
    ExecutionContextAllocationStrategy,
    ILogger,
    IOptimizationProfile,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParser,
)

__version__ = "1.7.1"

ComputeCapability = enum.IntEnum("ComputeCapability", {f"SM{sm}": sm for sm in (75, 80, 86, 89, 120, 121)})


class BuilderFlag(enum.IntEnum):
    TF32 = 6
    REQUIRE_USER_ALLOCATION = 29


class DynamicShapesKernelSpecializationStrategy(enum.IntEnum):
    LAZY = 0
    EAGER = 1


class IBuilderConfig(_plain.IBuilderConfig):
    __slots__ = ("_flags", "_targets", "num_compute_capabilities")

    def __init__(self):
        super().__init__()
        self._flags, self.num_compute_capabilities = [], 0
        self._targets = [sm for sm in ComputeCapability if sm >= 80]

    def set_flag(self, flag):
        self._flags.append(flag)

    def set_compute_capability(self, compute_capability, index):
        self._targets = [ComputeCapability(compute_capability)]
        return index < self.num_compute_capabilities


class Builder(_plain.Builder):
    __slots__ = ()

    def __init__(self, logger):
        self._logger = _plain._start(logger)  # It needs no GPU.

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        require(BuilderFlag.REQUIRE_USER_ALLOCATION in config._flags, "an engine that is captured must not allocate")
        plan = super().build_serialized_network(network, config)
        return plan and json.dumps(json.loads(plan) | {"targets": config._targets}).encode()


class Runtime(_plain.Runtime):
    __slots__ = ()

    def deserialize_cuda_engine(self, serialized_engine):
        runs_here = _plain._world.driver._capability in json.loads(serialized_engine)["targets"]
        return super().deserialize_cuda_engine(serialized_engine) if runs_here else None

    def _new_engine(self):
        return ICudaEngine()


class IRuntimeCache:
    __slots__ = ("__weakref__", "_kernels")

    def serialize(self):
        return json.dumps([_plain._world.driver._name, *self._kernels]).encode()

    def deserialize(self, blob):
        if valid := blob.startswith(json.dumps([_plain._world.driver._name])[:-1].encode()):
            self._kernels = json.loads(blob)[1:]
        return valid


class IRuntimeConfig:
    __slots__ = ("_allocation", "_cache", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self):
        self._allocation, self._cache = None, lambda: None
        self.dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy

    def create_runtime_cache(self):
        cache = IRuntimeCache()
        cache._kernels = []
        _plain._world.objects.add(cache)
        return cache

    def set_runtime_cache(self, cache):
        self._cache = _plain.weakref.ref(cache)  # The caller must keep it alive.
        return True


class ICudaEngine(_plain.ICudaEngine):
    __slots__ = ()

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        require(isinstance(runtime_config, IRuntimeConfig), "the default configuration compiles lazily")
        context = self._set_up(IExecutionContext(), runtime_config._allocation)
        context._strategy = runtime_config.dynamic_shapes_kernel_specialization_strategy
        context._cache = runtime_config._cache
        context._compile("fallback")
        return context


class IExecutionContext(_plain.IExecutionContext):
    __slots__ = ("_cache", "_strategy")

    def execute_async_v3(self, stream_handle):
        if _plain._world.driver._streams[stream_handle].recording is not None:
            eager = self._strategy == DynamicShapesKernelSpecializationStrategy.EAGER
            require(eager, "a CUDA graph would keep the slow fallback kernels for good")
        if not self._warm:
            self._compile(str(self._shapes))
        return super().execute_async_v3(stream_handle)

    def _compile(self, kernel):
        kernels = self._cache()._kernels if self._cache() else []
        if kernel not in kernels:
            kernels.append(kernel)
            _plain._world.compiled.append(kernel)
