"""A second form of a CPU graph, in the operators that OpenVINO runs on integers.

It is translated from the saved graph node by node, so it reads the same weights file and does the same arithmetic.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hcedge.arrays import Array
from hcedge_export.graphs.dialects import Dialect

_TO_CHANNELS_LAST = (0, 2, 3, 1)
_TOKEN_STEP = 16  # AMX multiplies 16 rows at once, so padding to a multiple of that costs little.


def write_openvino_graph(standard: Path) -> Path:
    """Write the form beside the saved graph."""
    model = ir.load(standard)
    translator = _Translator("openvino", model.graph)
    for node in list(model.graph):
        with translator.scope(str(node.name)):
            if results := translator.translate(node):
                ir.convenience.replace_all_uses_with(node.outputs, results)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    path = standard.with_suffix(".openvino.onnx")
    ir.save(model, path)
    return path


@dataclass(frozen=True)
class _Product:
    """y = (steps * step) @ (codes * scales) + bias, for uint8 `steps` and int8 `codes` [inputs, outputs]."""

    steps: ir.Value
    step: ir.Value
    codes: ir.Value
    scales: Array
    bias: Array

    @classmethod
    def read(cls, node: ir.Node, *places: int) -> "_Product":
        """Take the codes, step, scales, zero point and bias from these inputs. The zero point moves into the bias."""
        codes, step, scales, zero_point, bias = (_input(node, place) for place in places)
        offset = _array(zero_point) * _array(step) * _array(codes).sum(axis=0, dtype=np.float64) * _array(scales)
        return cls(_input(node, 0), step, codes, _array(scales), (_array(bias) - offset).astype(np.float32))


class _Translator(Dialect):
    def __init__(self, name: str, graph: ir.Graph) -> None:
        super().__init__(name, graph)
        self._products: dict[ir.Value, _Product] = {}
        self._maps: set[ir.Value | None] = set()
        """OCR's feature maps whose channels come last in the saved graph, and stay first here."""

    def translate(self, node: ir.Node) -> list[ir.Value] | None:
        """Return the values that replace the node's outputs, or None if OpenVINO takes the node as it is."""
        kind, x = node.op_type, _input(node, 0)
        if x in self._maps or _starts_mlp(node):
            return self._on_feature_map(node)
        if kind == "MatMulIntegerToFloat":
            return [self._multiply(_Product.read(node, 1, 2, 3, 4, 6))]
        if kind == "Split" and x in self._products:
            return self._multiply_in_parts(self._products[x], len(node.outputs))
        if kind == "QAttention":
            product, heads = _Product.read(node, 1, 3, 4, 6, 2), node.attributes["num_heads"].as_int()
            return [self.attention(self._multiply_in_parts(product, 3), heads, len(product.bias) // 3, None)]
        if kind == "QLinearConv":
            return [self._convolve(node)]
        if kind == "ConvTranspose" and _doubles_each_pixel(node):
            kernel = _array(_input(node, 1)).transpose(2, 3, 1, 0)  # [row, column, outputs, inputs]
            spread = self.op("Conv", x, np.ascontiguousarray(kernel.reshape(-1, kernel.shape[3], 1, 1)))
            return [self.op("DepthToSpace", spread, blocksize=2)]
        if kind == "QuickGelu" and node.attributes.get_float("alpha") == 1:
            return [self.op("Mul", x, self.op("Sigmoid", x))]
        if kind in ("Mul", "Div") and x in self._products:
            return [self.op(kind, self._fenced(x), _input(node, 1))]
        if kind == "NonZero":
            return [self._token_places(x)]
        return None

    def _multiply(self, product: _Product) -> ir.Value:
        x = self.op("DequantizeLinear", product.steps, product.step, np.uint8(0))
        weight = self.op("DequantizeLinear", product.codes, product.scales, axis=1)
        result = self.op("Add", self.op("MatMul", x, weight), product.bias)
        self._products[result] = product
        return result

    def _multiply_in_parts(self, product: _Product, count: int) -> list[ir.Value]:
        """Separate products for queries, keys and values save the copy that a split would make."""
        width = len(product.bias) // count
        parts = [slice(start, start + width) for start in range(0, count * width, width)]
        return [
            self._multiply(
                replace(
                    product,
                    codes=self.op("Slice", product.codes, [part.start], [part.stop], [1]),
                    scales=product.scales[part],
                    bias=product.bias[part],
                )
            )
            for part in parts
        ]

    def _on_feature_map(self, node: ir.Node) -> list[ir.Value]:
        """OpenVINO lays out a convolution's channels by itself, so OCR's MLPs run twice as fast as 1x1 convolutions."""
        x = _input(node, 0)
        if node.op_type == "Transpose":
            result = self.op("Identity", x)
            if x in self._maps:
                return [result]
        elif node.op_type == "MatMulIntegerToFloat":
            product = _Product.read(node, 1, 2, 3, 4, 6)
            codes = self.op("Unsqueeze", self.op("Transpose", product.codes), [2, 3])
            weight = self.op("DequantizeLinear", codes, product.scales, axis=0)
            result = self.op("Conv", self.op("DequantizeLinear", x, product.step, np.uint8(0)), weight, product.bias)
        elif node.op_type == "Mul":
            result = self.op("Mul", x, _array(_input(node, 1))[:, None, None])
        else:
            result = node.outputs[0]
        self._maps.add(result)
        return [result] if result is not node.outputs[0] else []

    def _convolve(self, node: ir.Node) -> ir.Value:
        x, step, zero_point, codes, scales, _, *grid, bias = (_input(node, place) for place in range(9))
        if (source := x.producer()) and source.op_type == "Transpose":
            # OpenVINO convolves integers only if it has quantized them itself, so the pixels go through a quantizer.
            x = self.op("QuantizeLinear", self.cast(x, np.float32), 1.0, np.uint8(0))
        weight = self.op("DequantizeLinear", codes, scales, axis=0)
        offset = (_array(bias) * _array(scales) * _array(step)).astype(np.float32)
        geometry: dict[str, Any] = dict(node.attributes)
        result = self.op("Conv", self.op("DequantizeLinear", x, step, zero_point), weight, offset, **geometry)
        return self.op("QuantizeLinear", result, *grid)

    def _fenced(self, product: ir.Value) -> ir.Value:
        """Put an operator that changes nothing between an integer product and a factor that follows it.

        OpenVINO 2026.5 would merge the factor into the product's scales, which is wrong if it differs by token.
        """
        return self.op("Max", product, float(np.finfo(np.float32).min))

    def _token_places(self, taken: ir.Value) -> ir.Value:
        """Pad the packed captions with tokens that nothing attends to, because each new length needs new kernels."""
        places = self.op("NonZero", taken)
        missing = self.op("Mod", self.op("Neg", self.op("Shape", places, start=1)), [_TOKEN_STEP])
        return self.op("Concat", places, self.op("Expand", [0], self.op("Concat", [2], missing, axis=0)), axis=1)


def _starts_mlp(node: ir.Node) -> bool:
    """Tell whether this node puts a feature map's channels last, to be smoothed for an integer product."""
    is_transposed = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == _TO_CHANNELS_LAST
    return is_transposed and any(user.op_type == "Mul" for user in node.successors())


def _doubles_each_pixel(node: ir.Node) -> bool:
    """Such a transposed convolution is a 1x1 convolution with four outputs for each pixel, which runs faster."""
    strides, kernel = node.attributes.get_ints("strides", ()), _array(_input(node, 1)).shape[2:]
    return len(node.inputs) == 2 and tuple(strides) == kernel == (2, 2)


def _input(node: ir.Node, place: int) -> ir.Value:
    value = node.inputs[place]
    assert value is not None
    return value


def _array(value: ir.Value) -> Array:
    assert value.const_value is not None
    return value.const_value.numpy()
