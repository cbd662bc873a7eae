"""TensorRT-RTX has no FP32 matrix product for Turing (RTX 20) cards, and the head is FP32.

So each such product is rewritten as C[m, n] = sum over k of A[m, k] * B[k, n], which is still FP32. That is slow for a
large matrix, but the head's are small.
"""

from typing import Any

import numpy as np

# TensorRT reads a constant only when it builds, so these arrays must outlive every network.
_AXES = {axis: np.array([axis], np.int64) for axis in (-1, -2, -3)}


def expand_fp32_products(trt: Any, network: Any) -> None:
    """Give the readers of every FP32 matrix product an equal sum of products. The builder drops the unread layer."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    for layer in layers:
        if layer.type != trt.LayerType.MATRIX_MULTIPLY or layer.get_output(0).dtype != trt.float32:
            continue
        layer.__class__ = trt.IMatrixMultiplyLayer  # The bindings' own way to reach a layer's settings.
        as_is, transposed = trt.MatrixOperation.NONE, layer.op1 == trt.MatrixOperation.TRANSPOSE
        if layer.op0 != as_is or not (transposed or layer.op1 == as_is):
            continue  # The exporter writes no other kind, and the builder names the layer if it meets one.
        product = layer.get_output(0)
        left = _unsqueezed(network, layer.get_input(0), -2 if transposed else -1)  # [..., m, 1, k] or [..., m, k, 1]
        right = _unsqueezed(network, layer.get_input(1), -3)  # [..., 1, n, k] or [..., 1, k, n]
        terms = network.add_elementwise(left, right, trt.ElementWiseOperation.PROD).get_output(0)
        k_axis = len(terms.shape) - (1 if transposed else 2)
        total = network.add_reduce(terms, trt.ReduceOperation.SUM, 1 << k_axis, False).get_output(0)
        for reader in layers:
            for index in range(reader.num_inputs):
                if (read := reader.get_input(index)) is not None and read.name == product.name:
                    reader.set_input(index, total)


def _unsqueezed(network: Any, tensor: Any, axis: int) -> Any:
    return network.add_unsqueeze(tensor, network.add_constant((1,), _AXES[axis]).get_output(0)).get_output(0)
