"""Converting an FP32 graph to FP16, except where that could overflow. Its inputs and outputs keep their types."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import ShapeInferencePass

from hcedge.backends.ort import open_session
from hcedge_export.graphs.builder import save_graph

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
COULD_OVERFLOW = "FP32: could overflow"

# Only a quarter of FP16's range counts as safe. Other memes may reach further, and so may a product's partial sums.
_SAFE_PEAK = float(np.finfo(np.float16).max) / 4
_Q_DQ = ("QuantizeLinear", "DequantizeLinear")


def to_half(model: ir.Model, inputs: Iterable[Mapping[str, NDArray[Any]]]) -> list[str]:
    """Convert the model in place. Return the scopes that stay in FP32 because their values on `inputs` are large."""
    ShapeInferencePass()(model)
    risky = _risky_nodes(model.graph, _peaks(model, inputs))
    for node in risky:
        node.doc_string = COULD_OVERFLOW
    _convert(model.graph, risky | {node for node in model.graph if node.op_type == "LayerNormalization"})
    return list(dict.fromkeys(str(node.name).partition("/")[0] for node in model.graph if node in risky))


def data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs that share the node's float type. ONNX defines Resize's scales as FP32, whatever its data is."""
    return node.inputs[:1] if node.op_type == "Resize" else node.inputs


def _peaks(model: ir.Model, inputs: Iterable[Mapping[str, NDArray[Any]]]) -> dict[ir.Value, float]:
    """The largest magnitude of every float tensor. It is measured in FP32, where an overflow cannot hide."""
    graph = model.graph
    computed = [value for node in graph for value in node.outputs if value.dtype == FLOAT]
    tape = ir.tape.Tape(graph)
    taps = [tape.op("ReduceMax", [tape.op("Abs", [value])], {"keepdims": 0}) for value in computed]
    for tap in taps:
        tap.dtype, tap.shape = FLOAT, ir.Shape([])
    graph.outputs.extend(taps)
    with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
        session = open_session(save_graph(model, Path(folder) / "tapped.onnx"))
        reached = np.max([session.run([tap.name for tap in taps], dict(batch)) for batch in inputs], axis=0)
        del session
    del graph.outputs[-len(taps) :]
    graph.remove(tape.nodes, safe=True)
    constants = {v: float(np.abs(_array(v)).max()) for v in graph.initializers.values() if v.dtype == FLOAT}
    return dict(zip(computed, reached.tolist(), strict=True)) | constants


def _risky_nodes(graph: ir.Graph, peaks: Mapping[ir.Value, float]) -> set[ir.Node]:
    def too_large(value: ir.Value | None) -> bool:
        return value is not None and not peaks.get(value, 0) <= _SAFE_PEAK

    risky = {node for node in graph if any(map(too_large, (*node.inputs, *node.outputs)))}
    # A cast between a product and its Q/DQ would undo INT8, so they change type together.
    for product in (node for node in graph if node.op_type == "MatMul"):
        group = [product]
        for node in group:
            group += [source for source in node.predecessors() if source.op_type in _Q_DQ]
        if risky.intersection(group):
            risky.update(group)
    return {node for node in risky if node.op_type != "LayerNormalization"}


def _convert(graph: ir.Graph, in_fp32: set[ir.Node]) -> None:
    retyped: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def as_type(value: ir.Value, dtype: ir.DataType, consumer: ir.Node) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in retyped:
            twin = retyped[value, dtype] = ir.val(f"{value.name}.{dtype.short_name()}", dtype, value.shape)
            if value.const_value is None:
                graph.insert_before(consumer, ir.node("Cast", [value], {"to": dtype}, outputs=[twin], name=twin.name))
            else:
                twin.const_value = ir.LazyTensor(
                    lambda: ir.tensor(_array(value).astype(dtype.numpy())),
                    dtype,
                    ir.Shape(value.const_value.shape.numpy()),
                    name=twin.name,
                )
                graph.register_initializer(twin)
        return retyped[value, dtype]

    for node in list(graph):
        dtype = FLOAT if node in in_fp32 else HALF
        for index, value in enumerate(data_inputs(node)):
            if value is not None and value.dtype in (FLOAT, HALF):
                node.replace_input_with(index, as_type(value, dtype, node))
        for value in (value for value in node.outputs if value.dtype == FLOAT):
            value.type = ir.TensorType(dtype)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", dtype)
    (result,) = graph.outputs
    if result.dtype == HALF:
        name, result.name = result.name, f"{result.name}.f16"
        graph.outputs[0] = ir.tape.Tape(graph).op(
            "Cast", [result], {"to": FLOAT}, output=ir.val(name, FLOAT, result.shape)
        )
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]


def _array(constant: ir.Value) -> NDArray[Any]:
    return constant.const_value.numpy()  # type: ignore[union-attr]
