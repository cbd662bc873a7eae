"""A thin layer over onnx-ir's tape: constants from tensors, named scopes, and saving."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

import hcedge

OPSET = 19
IR_VERSION = 10
MICROSOFT = "com.microsoft"

Operand = ir.Value | torch.Tensor | np.ndarray[Any, Any] | np.generic | float | list[int] | None


class GraphBuilder:
    """Builds one ONNX graph, or adds to `graph`. An operand that is not already a value in it becomes a constant.

    Float tensors and Python floats become `float_type`, lists become int64, and NumPy values keep their type.
    """

    float_type: type[np.generic] = np.float32

    def __init__(self, name: str, graph: ir.Graph | None = None) -> None:
        self.graph = graph or ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})
        self._tape = ir.tape.Tape(self.graph)
        self._scope = name
        self._count = 0

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the nodes made inside, so that profilers and error messages point at a layer."""
        outer, self._scope = self._scope, f"{self._scope}.{name}"
        try:
            yield
        finally:
            self._scope = outer

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        value = ir.val(name, dtype, shape)
        self.graph.inputs.append(value)
        return value

    def op(self, kind: str, *operands: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        return self.ops(kind, *operands, outputs=1, domain=domain, **attributes)[0]

    def ops(self, kind: str, *operands: Operand, outputs: int, domain: str = "", **attributes: Any) -> list[ir.Value]:
        if domain:
            self.graph.opset_imports[domain] = 1
        inputs = [None if operand is None else self.value(operand) for operand in operands]
        name = self._name(kind)
        results = [ir.Value(name=f"{name}.{index}") for index in range(outputs)]
        return list(self._tape.op_multi_out(kind, inputs, attributes, outputs=results, domain=domain, name=name))

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        name = self._name("constant")
        if isinstance(operand, torch.Tensor):
            # Converted only while being written, so that a whole tower is never in memory twice.
            source = operand.detach().numpy()
            dtype = np.dtype(self.float_type) if operand.is_floating_point() else source.dtype
            tensor: ir.TensorProtocol = ir.LazyTensor(
                lambda: ir.tensor(np.ascontiguousarray(source, dtype)),
                ir.DataType.from_numpy(dtype),
                ir.Shape(source.shape),
                name=name,
            )
        else:
            kind = np.int64 if isinstance(operand, list) else self.float_type if type(operand) is float else None
            tensor = ir.tensor(np.asarray(operand, kind), name=name)
        return self._tape.initializer(tensor)

    def cast(self, value: ir.Value, dtype: type[np.generic]) -> ir.Value:
        return self.op("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def finish(self, output: ir.Value, name: str, shape: Sequence[int | str]) -> ir.Model:
        """The model whose one output, in FP32, is `output`."""
        if self.float_type is not np.float32:
            output = self.cast(output, np.float32)
        output.name, output.dtype, output.shape = name, ir.DataType.FLOAT, ir.Shape(shape)
        self.graph.outputs.append(output)
        return ir.Model(self.graph, ir_version=IR_VERSION, producer_name="hcedge", producer_version=hcedge.__version__)

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._scope}/{kind}_{self._count}"


def weights_path(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.data")


def save_graph(model: ir.Model, path: Path) -> Path:
    """Save a graph with its weights in a second file, which ONNX Runtime can map and which may pass protobuf's 2 GB."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ir.save(model, path, external_data=weights_path(path).name, alignment=4096)
    return path
