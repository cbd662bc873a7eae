"""How a target spells a linear layer, attention and the other steps of a tower."""

import math

import numpy as np
import onnx_ir as ir
import torch

from hcedge_export.graphs.builder import MICROSOFT, GraphBuilder
from hcedge_export.towers.description import (
    NORM_EPSILON,
    PIXEL_CENTRE,
    PIXEL_STEP,
    Int8Linear,
    Linear,
    Norm,
    PatchEmbedding,
)


class Dialect(GraphBuilder):
    """Standard ONNX operators in float."""

    def linear(self, x: ir.Value, layer: Linear) -> ir.Value:
        return self.op("Add", self.op("MatMul", x, layer.weight), layer.bias)

    def norm(self, x: ir.Value, norm: Norm) -> ir.Value:
        return self.op("LayerNormalization", x, norm.gain, norm.bias, axis=-1, epsilon=NORM_EPSILON)

    def activation(self, x: ir.Value, *, quick: bool) -> ir.Value:
        if quick:
            return self.op("Mul", x, self.op("Sigmoid", self.op("Mul", x, 1.702)))
        doubled = self.op("Mul", x, self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0))
        return self.op("Mul", doubled, 0.5)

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
        """The layer `qkv` and attention as one operator, if the target has one."""
        return None

    def lookup(self, table: torch.Tensor, ids: ir.Value) -> ir.Value:
        return self.op("Gather", table, ids)

    def project_patches(self, pixels: ir.Value, embedding: PatchEmbedding) -> ir.Value:
        x = self.op("Mul", self.op("Sub", self.cast(pixels, np.float32), PIXEL_CENTRE), PIXEL_STEP)
        return self.op("MatMul", self._cut_patches(x, embedding), embedding.projection)

    def _cut_patches(self, x: ir.Value, embedding: PatchEmbedding) -> ir.Value:
        patch, grid = embedding.patch_size, embedding.image_size // embedding.patch_size
        x = self.op("Transpose", self.op("Reshape", x, [0, grid, patch, grid, patch * 3]), perm=[0, 1, 3, 2, 4])
        return self.op("Reshape", x, [0, grid**2, patch**2 * 3])


class CpuDialect(Dialect):
    """ONNX Runtime's own fused operators."""

    def linear(self, x: ir.Value, layer: Linear) -> ir.Value:
        if not isinstance(layer, Int8Linear):
            return super().linear(x, layer)
        return self._integer_product(self._quantize(x, layer), layer)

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

    def activation(self, x: ir.Value, *, quick: bool) -> ir.Value:
        if quick:
            return self.op("QuickGelu", x, alpha=1.702, domain=MICROSOFT)
        return self.op("Gelu", x, domain=MICROSOFT)


class CpuInt8Dialect(CpuDialect):
    def project_patches(self, pixels: ir.Value, embedding: PatchEmbedding) -> ir.Value:
        if embedding.rounded is None:
            return super().project_patches(pixels, embedding)
        return self._integer_product(self._cut_patches(pixels, embedding), embedding.rounded)

    def lookup(self, table: torch.Tensor, ids: ir.Value) -> ir.Value:
        """The table in 8 bits with a scale per token. Its rows are rotated, so they have no outliers."""
        scales = table.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
        codes = (table / scales).round().to(torch.int8)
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
