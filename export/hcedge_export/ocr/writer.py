"""Writing a PP-OCR network as a graph that keeps to `hcedge.inputs.ocr.networks`, in float."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from hcedge.inputs.ocr.stock import PIXEL_MIDDLE
from hcedge_export.graphs.dialects import CpuDialect, Dialect
from hcedge_export.ocr.source import Step, attributes, constant, operand, steps

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
CLASS_GROUP = 128
_MASKED_LOGIT = -1000.0
_TO_THE_END = 2**31 - 1


class FloatWriter:
    """Copies the source's steps into a dialect's graph. Subclasses write some kinds of step in their own way."""

    runs: ClassVar[Sequence[str]] = ("norm",)

    def __init__(self, source: ir.Model, graph: Dialect) -> None:
        self.source, self.graph = source, graph
        self.values: dict[ir.Value, ir.Value] = {}

    def steps(self) -> list[Step]:
        return list(steps(list(self.source.graph), self.runs))

    def write(self, pixels: ir.Value, shape: list[int]) -> ir.Value:
        """The source's output for uint8 pixels, which `shape` turns into [rows, height, width, 3]."""
        self.take(pixels, shape)
        for index, step in enumerate(self.steps()):
            with self.graph.scope(f"{index}"):
                self.write_step(step)
        return self.get(self.source.graph.outputs[0])

    def take(self, pixels: ir.Value, shape: list[int]) -> None:
        x = self.graph.op("Reshape", self.graph.cast(pixels, np.float32), shape)
        x = self.graph.op("Transpose", x, perm=TO_CHANNELS_FIRST)
        self.values[self.source.graph.inputs[0]] = self.graph.op("Sub", self.graph.op("Div", x, PIXEL_MIDDLE), 1.0)

    def get(self, value: ir.Value) -> ir.Value:
        """The new graph's twin of a source value."""
        if value not in self.values:
            assert value.const_value is not None
            self.values[value] = self.graph.value(value.const_value.numpy())
        return self.values[value]

    def write_step(self, step: Step) -> None:
        first = step.nodes[0]
        if step.kind == "norm":  # as one operator, which cannot overflow FP16
            gain, bias = constant(step.nodes[-2], 1), constant(step.nodes[-1], 1)
            epsilon = float(constant(step.nodes[4], 1))
            self.values[step.output] = self.graph.op(
                "LayerNormalization", self.get(step.input), gain, bias, axis=-1, epsilon=epsilon
            )
        elif is_spatial_mean(first):
            self.values[step.output] = self.graph.op("GlobalAveragePool", self.get(step.input))
        elif not isinstance(self.graph, CpuDialect) and (rewritten := self._for_cuda(first)) is not None:
            self.values[step.output] = rewritten
        else:
            for node in step.nodes:
                self.copy(node, (self.get(value) if _is_given(value) else None for value in node.inputs))

    def _for_cuda(self, node: ir.Node) -> ir.Value | None:
        """Write a Resize or an AveragePool with other operators, or return None for any other node.

        JetPack 6 has ONNX Runtime 1.23, whose CUDA provider would send these two to the CPU at opset 19.
        """
        op = self.graph.op
        if factor := _repetitions(node):
            return op("DepthToSpace", op("Tile", self.get(operand(node, 0)), [1, factor**2, 1, 1]), blocksize=factor)
        if cell := _pooled_cell(node):
            x, total = self.get(operand(node, 0)), None
            for place in np.ndindex(*cell):  # Each slice takes one place of every whole cell.
                ends = [start - size + 1 or _TO_THE_END for start, size in zip(place, cell, strict=True)]
                part = op("Slice", x, list(place), ends, [2, 3], cell)
                total = part if total is None else op("Add", total, part)
            return op("Mul", total, 1 / math.prod(cell))
        return None

    def copy(self, node: ir.Node, inputs: Iterable[ir.Value | None]) -> None:
        results = self.graph.ops(node.op_type, *inputs, outputs=len(node.outputs), **attributes(node))
        self.values.update(zip(node.outputs, results, strict=True))


class PaddedLineWriter(FloatWriter):
    """For a GPU, which pads each line with zeros to the width of a bucket. The padding changes no result.

    Columns of padding are zeroed before each convolution that looks sideways, and are left out of every mean and of
    attention. This is exact when a line's width is a multiple of STEP.
    """

    def take(self, pixels: ir.Value, shape: list[int]) -> None:
        super().take(pixels, shape)
        top_row = self.graph.op("Reshape", self.graph.cast(pixels, np.float32), shape)
        top_row = self.graph.op("Slice", top_row, [0, 0], [1, 1], [1, 3])
        self._masks = {1: self.graph.op("Reshape", self.graph.op("Min", top_row, 1.0), [0, 1, 1, -1])}
        self._strides = {self.source.graph.inputs[0]: 1}

    def write_step(self, step: Step) -> None:
        node, op = step.nodes[0], self.graph.op
        stride = max((self._strides.get(value, 0) for value in node.inputs if value is not None), default=0)
        self._strides[step.output] = stride * node.attributes.get_ints("strides", [1])[-1]
        if step.kind in ("Conv", "MaxPool") and node.attributes.get_ints("kernel_shape", [1])[-1] > 1:
            rest = (self.get(operand(node, index)) for index in range(1, len(node.inputs)))
            self.copy(node, [op("Mul", self.get(step.input), self._mask(stride)), *rest])
        elif is_spatial_mean(node):
            mean = op("GlobalAveragePool", op("Mul", self.get(step.input), self._mask(stride)))
            share = op("Max", op("GlobalAveragePool", self._mask(stride)), 1e-3)  # a row may be all padding
            self.values[step.output] = op("Div", mean, share)
        elif step.kind == "Softmax" and not step.output.is_graph_output():
            bias = op("Mul", op("Sub", 1.0, self._mask(stride)), _MASKED_LOGIT)
            self.copy(node, [op("Add", self.get(step.input), bias)])
        else:
            super().write_step(step)

    def _mask(self, stride: int) -> ir.Value:
        """[rows, 1, 1, width / stride]: 1 on the line, and 0 on its padding."""
        if stride not in self._masks:
            self._masks[stride] = self.graph.op(
                "MaxPool", self._masks[1], kernel_shape=[1, stride], strides=[1, stride]
            )
        return self._masks[stride]


def _is_given(value: ir.Value | None) -> TypeGuard[ir.Value]:
    """Old opsets spell a missing optional input, such as that of Resize, as an empty float constant."""
    tensor = None if value is None else value.const_value
    return value is not None and (tensor is None or tensor.size > 0 or tensor.dtype != ir.DataType.FLOAT)


def _repetitions(node: ir.Node) -> int | None:
    """If the node is a Resize that only repeats each pixel, return how often along each side."""
    kind = [node.attributes.get_string(name) for name in ("mode", "coordinate_transformation_mode", "nearest_mode")]
    if node.op_type != "Resize" or kind != ["nearest", "asymmetric", "floor"]:
        return None
    *_, factor = scales = constant(node, 2).tolist()
    return int(factor) if scales == [1, 1, int(factor), int(factor)] else None


def _pooled_cell(node: ir.Node) -> list[int] | None:
    """If the node is an AveragePool over cells that lie edge to edge with no padding, return a cell's size."""
    given, cell = node.attributes, list(node.attributes.get_ints("kernel_shape", []))
    padded = any(given.get_ints("pads", [])) or given.get_int("ceil_mode") or "SAME" in given.get_string("auto_pad", "")
    return (
        cell if node.op_type == "AveragePool" and list(given.get_ints("strides", [])) == cell and not padded else None
    )


def is_spatial_mean(node: ir.Node) -> bool:
    """PP-OCR's networks spell the mean over a whole feature map in two ways."""
    if node.op_type == "GlobalAveragePool":
        return True
    axes = operand(node, 1).const_value if node.op_type == "ReduceMean" and len(node.inputs) > 1 else None
    return axes is not None and axes.numpy().tolist() == [2, 3] and node.attributes.get_int("keepdims", 1) == 1


def append_best_symbols(graph: Dialect, code_points: NDArray[np.float32], *, grouped: bool) -> None:
    """Turn a finished graph's [rows, steps, classes] into [rows, steps, (code point, probability)].

    A CPU's TopK is ten times slower than its ReduceMax. So if the classes fill whole groups, the best group is found
    first, and then the best class in it.
    """
    probabilities = graph.graph.outputs.pop()
    name, probabilities.name = str(probabilities.name), "probabilities"
    if grouped:
        groups = graph.op("Reshape", probabilities, [0, 0, -1, CLASS_GROUP])
        group = graph.ops("TopK", graph.op("ReduceMax", groups, [3], keepdims=0), [1], outputs=2, axis=-1)[1]
        members = graph.op("Add", graph.op("Mul", group, [CLASS_GROUP]), list(range(CLASS_GROUP)))
        chosen = graph.op("GatherElements", probabilities, members, axis=2)
        best, place = graph.ops("TopK", chosen, [1], outputs=2, axis=-1)
        classes = graph.op("GatherElements", members, place, axis=2)
    else:
        best, classes = graph.ops("TopK", probabilities, [1], outputs=2, axis=-1)
    symbols = graph.op("Concat", graph.op("Gather", code_points, classes), best, axis=-1)
    symbols.name, symbols.dtype, symbols.shape = name, ir.DataType.FLOAT, ir.Shape(["batch", "steps", 2])
    graph.graph.outputs.append(symbols)
