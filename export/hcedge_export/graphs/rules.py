"""The rules that a graph must follow to be right and fast on every TensorRT from 10.3 on.

The exporter checks them itself, for two reasons. TensorRT need not be installed during an export. And NVIDIA's builders
accept several kinds of graph that they then compute wrongly, or that other versions of TensorRT reject.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from hcedge_export.errors import ExportError
from hcedge_export.graphs.builder import IR_VERSION, OPSET
from hcedge_export.graphs.half import COULD_OVERFLOW, FLOAT, HALF, data_inputs

_UNSUPPORTED = ("Attention", "DynamicQuantizeLinear", "MatMulInteger", "QLinearMatMul", "QLinearConv", "ConvInteger")
# These square or sum their inputs, which overflows FP16. The last three are LayerNormalization taken apart.
_FP32_ONLY = ("LayerNormalization", "ReduceL2", "LpNormalization", "ReduceMean", "Pow", "Sqrt")


def check_rules(path: Path, *, half: bool) -> None:
    """Raise `ExportError` if the graph breaks a rule. With `half` it must be mostly FP16, and otherwise all FP32."""
    if broken := list(broken_rules(ir.load(path), half=half)):
        raise ExportError(f"{path.name} is not safe for TensorRT, which is a fault in hcedge: {'; '.join(broken[:5])}")


def broken_rules(model: ir.Model, *, half: bool) -> Iterator[str]:
    if (model.opset_imports.get(""), model.ir_version) != (OPSET, IR_VERSION):
        yield f"the graph must have opset {OPSET} and IR version {IR_VERSION}"
    ShapeInferencePass(strict_mode=False, check_type=False)(model)
    for value in model.graph.inputs:
        if value.dtype == ir.DataType.UINT8 and any(node.op_type != "Cast" for node in value.consumers()):
            yield f"{value.name}: uint8 must be cast before anything else touches it"
        if value.name in ("token_ids", "lengths") and value.dtype != ir.DataType.INT32:
            yield f"{value.name} must be int32"
    for node in model.graph:
        yield from (f"{node.name}: {rule}" for rule in _node_rules(node, half=half))
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            yield from (f"{node.name}: {rule}" for rule in _quantization_rules(node))


def _node_rules(node: ir.Node, *, half: bool) -> Iterator[str]:
    types = {value.dtype for value in data_inputs(node) if value is not None}
    if node.domain or node.op_type in _UNSUPPORTED:
        yield f"{node.op_type} is not a standard operator that TensorRT 10.3 takes"
    if {FLOAT, HALF} <= types:
        yield "no operator may mix FP16 and FP32"
    if HALF in types and (not half or node.op_type in _FP32_ONLY):
        yield f"{node.op_type} must be in FP32 here"
    if half and node.op_type == "MatMul" and FLOAT in types and node.doc_string != COULD_OVERFLOW:
        yield "a product that is not INT8 must be FP16"
    if node.op_type == "Softmax":
        source = _producer(node, 0)
        while source and source.op_type in ("Add", "Cast"):
            source = _producer(source, 0)
        if source is None or source.op_type != "MatMul":
            yield "queries must be scaled before their product, or attention is not fused"


def _quantization_rules(node: ir.Node) -> Iterator[str]:
    data, scale, zero_point = (*node.inputs, None)[:3]
    if data is None or scale is None or scale.const_value is None:
        yield "scales must be constants"
        return
    scales = scale.const_value.numpy()
    if zero_point is None or zero_point.const_value is None:
        yield "the zero point must be explicit"
    elif zero_point.dtype != ir.DataType.INT8:
        yield "only int8 may be quantized, and no bias"
    elif zero_point.const_value.numpy().any():
        yield "the zero point must be 0"
    if not (np.isfinite(scales) & (scales >= np.finfo(scales.dtype).tiny)).all():
        yield "scales must be positive, finite and not subnormal"
    if node.attributes.get_int("block_size"):
        yield "blocked INT8 is not portable"
    if data.const_value is None:
        if scales.size != 1:
            yield "activations take one scale per tensor"
    elif len(data.const_value.shape) != 2 or node.attributes.get_int("axis", 1) not in (1, -1) or scales.ndim != 1:
        yield "weights take one scale per output channel"
    if node.op_type == "DequantizeLinear" and any(user.op_type != "MatMul" for user in node.successors()):
        yield "DequantizeLinear must feed its MatMul directly"


def _producer(node: ir.Node, index: int) -> ir.Node | None:
    value = node.inputs[index]
    return None if value is None else value.producer()
