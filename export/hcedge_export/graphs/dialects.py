"""Which ONNX operators each target uses for a linear layer, attention and the other steps of a tower."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from hcedge_export.graphs.builder import MICROSOFT, GraphBuilder
from hcedge_export.towers.description import (
    PIXEL_CENTRE,
    PIXEL_STEP,
    QUICK_GELU_SLOPE,
    Activation,
    Int8Linear,
    Linear,
    Norm,
    PatchEmbedding,
)

_TANH_GELU_SLOPE, _TANH_GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_TANH_GELU_SATURATES = 10.0  # past this input, the sigmoid is 0 or 1 to FP32's precision
_TABLE_ROWS_AT_ONCE = 1 << 14


class Dialect(GraphBuilder):
    """Standard ONNX operators in float."""

    packs_captions = False
    """Whether the text graph lays a batch's captions end to end, so that no work goes into padding."""

    def linear(self, x: ir.Value, layer: Linear) -> ir.Value:
        return self.op("Add", self.op("MatMul", x, layer.weight), layer.bias)

    def split_linear(self, x: ir.Value, layer: Linear, width: int) -> list[ir.Value]:
        """The layer's outputs in parts of this width."""
        parts = len(layer.bias) // width
        return self.ops("Split", self.linear(x, layer), [width] * parts, outputs=parts, axis=2)

    def norm(self, x: ir.Value, norm: Norm) -> ir.Value:
        return self.op("LayerNormalization", x, norm.gain, norm.bias, axis=-1, epsilon=norm.epsilon)

    def activation(self, x: ir.Value, activation: Activation) -> ir.Value:
        if activation == "quick_gelu":
            return self.op("Mul", x, self.op("Sigmoid", self.op("Mul", x, QUICK_GELU_SLOPE)))
        if activation == "gelu_tanh":
            # (1 + tanh(u)) / 2 = sigmoid(2u). The clipping changes no result, and keeps the cube within FP16's range.
            clipped = self.op("Clip", x, -_TANH_GELU_SATURATES, _TANH_GELU_SATURATES)
            cubic = self.op("Mul", self.op("Mul", clipped, clipped), 2 * _TANH_GELU_SLOPE * _TANH_GELU_CUBIC)
            argument = self.op("Mul", clipped, self.op("Add", cubic, 2 * _TANH_GELU_SLOPE))
            return self.op("Mul", x, self.op("Sigmoid", argument))
        doubled = self.op("Mul", x, self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0))
        return self.op("Mul", doubled, 0.5)

    def hidden(self, x: ir.Value, layer: Linear, activation: Activation, gain: torch.Tensor | None = None) -> ir.Value:
        """An MLP's hidden layer: activation(layer(x)) * gain."""
        x = self.activation(self.linear(x, layer), activation)
        return x if gain is None else self.op("Mul", x, gain)

    def attention(self, qkv: list[ir.Value], heads: int, width: int, mask: ir.Value | None) -> ir.Value:
        """Each of `qkv` is [batch, tokens, width]. `mask` is added to the logits [batch, heads, queries, keys]."""
        query, key, value = (
            self.op("Transpose", self.op("Reshape", x, [0, 0, heads, width // heads]), perm=order)
            for x, order in zip(qkv, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        logits = self.op("MatMul", query, key)
        if mask is not None:
            logits = self.op("Add", logits, mask)
        mixed = self.op("MatMul", self.op("Softmax", logits, axis=-1), value)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])

    def fused_attention(self, x: ir.Value, qkv: Linear, heads: int, *, causal: bool) -> ir.Value | None:
        """The layer `qkv` followed by the target's own attention operator, or None if it has no such operator."""
        return None

    def lookup(self, table: torch.Tensor, ids: ir.Value) -> ir.Value:
        return self.op("Gather", table, ids)

    def project_patches(self, pixels: ir.Value, embedding: PatchEmbedding) -> ir.Value:
        x = self.op("Mul", self.op("Sub", self.cast(pixels, self.float_type), PIXEL_CENTRE), PIXEL_STEP)
        return self.op("MatMul", self._cut_patches(x, embedding), embedding.projection)

    def _cut_patches(self, x: ir.Value, embedding: PatchEmbedding) -> ir.Value:
        patch, grid = embedding.patch_size, embedding.grid
        if grid * patch < embedding.image_size:
            x = self.op("Slice", x, [0, 0], [grid * patch] * 2, [1, 2])
        x = self.op("Transpose", self.op("Reshape", x, [0, grid, patch, grid, patch * 3]), perm=[0, 1, 3, 2, 4])
        return self.op("Reshape", x, [0, grid**2, patch**2 * 3])


class OnnxRuntimeDialect(Dialect):
    """ONNX Runtime's fused activations, which both its CPU provider and its CUDA provider have."""

    def activation(self, x: ir.Value, activation: Activation) -> ir.Value:
        if activation == "quick_gelu":
            return self.op("QuickGelu", x, alpha=QUICK_GELU_SLOPE, domain=MICROSOFT)
        return self.op("FastGelu" if activation == "gelu_tanh" else "Gelu", x, domain=MICROSOFT)


class CpuDialect(OnnxRuntimeDialect):
    """The integer operators of ONNX Runtime's CPU provider, for the layers that are INT8."""

    packs_captions = True

    def linear(self, x: ir.Value, layer: Linear) -> ir.Value:
        if not isinstance(layer, Int8Linear):
            return super().linear(x, layer)
        return self._integer_product(self._quantize(x, layer), layer)

    def hidden(self, x: ir.Value, layer: Linear, activation: Activation, gain: torch.Tensor | None = None) -> ir.Value:
        """QuickGELU(x) = SiLU(1.702 x) / 1.702, and ONNX Runtime's SiLU takes a third of its QuickGELU's time.

        The two factors cost nothing, because they go into the layer's scales and the gain.
        """
        if activation != "quick_gelu" or gain is None or not isinstance(layer, Int8Linear):
            return super().hidden(x, layer, activation, gain)
        steeper = replace(layer, scales=QUICK_GELU_SLOPE * layer.scales, code_bias=QUICK_GELU_SLOPE * layer.code_bias)
        silu = self.op("QuickGelu", self.linear(x, steeper), alpha=1.0, domain=MICROSOFT)
        return self.op("Mul", silu, gain / QUICK_GELU_SLOPE)

    def fused_attention(self, x: ir.Value, qkv: Linear, heads: int, *, causal: bool) -> ir.Value | None:
        """QAttention writes each head's product where attention reads it, with no split or transpose between."""
        if not isinstance(qkv, Int8Linear):
            return None
        steps, zero_point = self._quantize(x, qkv), np.uint8(qkv.zero_point)
        operands = (steps, qkv.codes, qkv.code_bias, qkv.step, qkv.scales, None, zero_point)
        return self.op(
            "QAttention", *operands, num_heads=heads, scale=1.0, unidirectional=int(causal), domain=MICROSOFT
        )

    def _quantize(self, x: ir.Value, layer: Int8Linear) -> ir.Value:
        return self.op("QuantizeLinear", x, layer.step, np.uint8(layer.zero_point))

    def _integer_product(self, steps: ir.Value, layer: Int8Linear) -> ir.Value:
        operands = (steps, layer.codes, layer.step, layer.scales, np.uint8(layer.zero_point), None, layer.code_bias)
        return self.op("MatMulIntegerToFloat", *operands, domain=MICROSOFT)


class CpuInt8Dialect(CpuDialect):
    """As `CpuDialect`, with the embeddings in INT8 as well."""

    def project_patches(self, pixels: ir.Value, embedding: PatchEmbedding) -> ir.Value:
        if embedding.rounded is None:
            return super().project_patches(pixels, embedding)
        return self._integer_product(self._cut_patches(pixels, embedding), embedding.rounded)

    def lookup(self, table: torch.Tensor, ids: ir.Value) -> ir.Value:
        """Store the table in 8 bits with a scale for each token. Its rows are rotated, so they have no outliers."""
        low, high = table.aminmax(dim=1, keepdim=True)
        scales = torch.maximum(-low, high).clamp(min=1e-12) / 127
        parts = zip(table.split(_TABLE_ROWS_AT_ONCE), scales.split(_TABLE_ROWS_AT_ONCE), strict=True)
        codes = torch.cat([(rows / scale).round().to(torch.int8) for rows, scale in parts])
        return self.op("Mul", self.cast(self.op("Gather", codes, ids), np.float32), self.op("Gather", scales, ids))


class NvidiaDialect(Dialect):
    """INT8 as symmetric Q/DQ pairs, which TensorRT fuses into the product."""

    def linear(self, x: ir.Value, layer: Linear) -> ir.Value:
        if not isinstance(layer, Int8Linear):
            return super().linear(x, layer)
        # TensorRT has no zero points. Moving x by a whole number of steps gives the same grid, and the bias undoes it.
        shift = (layer.zero_point - 128) * layer.step
        sums = torch.from_numpy(layer.codes.numpy().sum(axis=0, dtype=np.int32))  # torch would widen a whole copy
        bias = layer.code_bias - shift * sums * layer.scales
        grid = (self.value(layer.step), self.value(np.int8(0)))
        steps = self.op("QuantizeLinear", self.op("Add", x, shift) if shift else x, *grid)
        weight = self.op("DequantizeLinear", layer.codes, layer.scales, np.zeros(len(bias), np.int8), axis=1)
        return self.op("Add", self.op("MatMul", self.op("DequantizeLinear", steps, *grid), weight), bias)
