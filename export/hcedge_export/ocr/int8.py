"""Writing a PP-OCR network in INT8 for ONNX Runtime's CPU provider."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from hcedge.arrays import Pixels
from hcedge.inputs.ocr.stock import PIXEL_MIDDLE
from hcedge_export.graphs.dialects import Dialect
from hcedge_export.ocr.calibration import calibrate
from hcedge_export.ocr.source import Step, attributes, constant
from hcedge_export.ocr.writer import CLASS_GROUP, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, FloatWriter
from hcedge_export.towers.description import Int8Linear, Linear

_SECOND_PRODUCT = 7  # its place among the nodes of an "mlp" step
_NEVER = -1e4  # a logit whose probability is 0
_HEADROOM = 1.1  # over the largest value that calibration saw


@dataclass(frozen=True)
class Codes:
    """A feature map as uint8 [rows, channels, height, width]. It stands for (value - zero_point) * steps."""

    value: ir.Value
    steps: Tensor  # [channels]
    zero_point: int = 0


class Int8Writer(FloatWriter):
    """Three kinds of step do nine tenths of the work, and become integer products.

    - The MLP of each block is two 1x1 convolutions, which are matrix products once the channels come last.
    - The stem's convolutions hand uint8 to each other. Each channel has its own step, which the next weights absorb.
    - The recogniser's classifier is one large product.

    Depthwise convolutions, squeeze-and-excitation and attention stay in FP32, where they are as fast.
    """

    runs = ("norm", "mlp", "classifier", "convolution")

    def __init__(self, source: ir.Model, graph: Dialect, samples: Sequence[Pixels], largest_code: int) -> None:
        super().__init__(source, graph)
        self.calibration = calibrate(source, list(filter(_is_integer, self.steps())), samples, largest_code)
        self._codes: dict[ir.Value, Codes] = {}
        self._channels_last: dict[ir.Value | None, ir.Value] = {}

    def take(self, pixels: ir.Value, shape: list[int]) -> None:
        x = self.graph.op("Transpose", self.graph.op("Reshape", pixels, shape), perm=TO_CHANNELS_FIRST)
        self._codes[self.source.graph.inputs[0]] = Codes(x, torch.full([3], 1 / PIXEL_MIDDLE), 128)

    def get(self, value: ir.Value) -> ir.Value:
        if value in self._codes and value not in self.values:
            codes = self._codes[value]
            x = self.graph.op("DequantizeLinear", codes.value, 1.0, np.uint8(codes.zero_point))
            self.values[value] = self.graph.op("Mul", x, codes.steps[:, None, None])
        return super().get(value)

    def write_step(self, step: Step) -> None:
        node = step.nodes[0]
        coded = [self._codes[value] for value in node.inputs if value in self._codes]
        if step.kind == "mlp":
            self._mlp(step)
        elif step.kind == "classifier":
            self.values[step.output] = self.graph.op("Softmax", self._product(self.get(step.input), step, 0), axis=-1)
        elif _is_integer(step):
            self._convolution(step)
        elif step.kind == "Add" and set(node.inputs) <= self._channels_last.keys():  # the residual around an MLP
            total = self.graph.op("Add", *(self._channels_last[value] for value in node.inputs))
            self.values[step.output] = self.graph.op("Transpose", total, perm=TO_CHANNELS_FIRST)
        elif step.kind in ("MaxPool", "Concat") and len(coded) == len(node.inputs):
            value = self.graph.op(step.kind, *(codes.value for codes in coded), **attributes(node))
            self._codes[step.output] = Codes(value, torch.cat([codes.steps for codes in coded]))
        else:
            super().write_step(step)

    def _mlp(self, step: Step) -> None:
        x = self.graph.op("Transpose", self.get(step.input), perm=TO_CHANNELS_LAST)
        hidden = self.graph.op("Gelu", self._product(x, step, 0), domain="com.microsoft")
        y = self._product(hidden, step, _SECOND_PRODUCT)
        self._channels_last[step.input], self._channels_last[step.output] = x, y
        self.values[step.output] = self.graph.op("Transpose", y, perm=TO_CHANNELS_FIRST)

    def _product(self, x: ir.Value, step: Step, start: int) -> ir.Value:
        factors, layer = self.calibration.smoothed(step, start)
        layer = _in_whole_groups(layer) if step.kind == "classifier" else layer
        return self.graph.linear(self.graph.op("Mul", x, factors), layer)

    def _convolution(self, step: Step) -> None:
        """Convolution, bias and ReLU as one operator. The ReLU is the clipping of its output at 0."""
        node, source, layer = step.nodes[0], self._as_codes(step.input), step.linear()
        shape = constant(node, 1).shape
        input_steps = source.steps.repeat_interleave(shape[2] * shape[3])
        output_steps = self._steps(step.output, levels=255)
        between_codes = Linear(layer.weight * input_steps[:, None] / output_steps, layer.bias / output_steps)
        rounded = self.calibration.rounded(between_codes, self.calibration.patches[node] / input_steps)
        weights = (rounded.codes.T.reshape(shape), rounded.scales, np.zeros(shape[0], np.int8))
        bias = (rounded.code_bias / rounded.scales).round().int()
        operands = (source.value, 1.0, np.uint8(source.zero_point), *weights, 1.0, np.uint8(0), bias)
        self._codes[step.output] = Codes(self.graph.op("QLinearConv", *operands, **attributes(node)), output_steps)

    def _as_codes(self, value: ir.Value) -> Codes:
        if value not in self._codes:
            steps = self._steps(value, levels=127)
            x = self.graph.op("Mul", self.get(value), 1 / steps[:, None, None])
            self._codes[value] = Codes(self.graph.op("QuantizeLinear", x, 1.0, np.uint8(128)), steps, 128)
        return self._codes[value]

    def _steps(self, value: ir.Value, levels: int) -> Tensor:
        peaks = self.calibration.peaks[value]
        return peaks.clamp(min=float(peaks.median()) / 4 + 1e-6) * _HEADROOM / levels


def _in_whole_groups(classifier: Int8Linear) -> Int8Linear:
    """Fill the last group of classes with copies of the first class that can never win."""
    count = len(classifier.bias)
    classes = torch.arange(count + -count % CLASS_GROUP)
    padded = classifier.columns(classes.where(classes < count, 0))
    return replace(padded, code_bias=padded.code_bias.where(classes < count, _NEVER))


def _is_integer(step: Step) -> bool:
    """Squeeze-and-excitation has a convolution and a ReLU too, but on a single pixel."""
    source = step.input.producer()
    pooled = source is not None and source.op_type in ("ReduceMean", "GlobalAveragePool")
    return step.kind in ("mlp", "classifier") or (step.kind == "convolution" and not pooled)
