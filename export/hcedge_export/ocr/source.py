"""A PP-OCR model file, read as a list of steps that the graph writer and the calibration both walk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from hcedge.inputs.ocr.stock import load_stock
from hcedge_export.graphs.builder import OPSET
from hcedge_export.towers.description import Linear

# Paddle writes each layer as a run of small operators. These runs are read as one step.
_RUNS = {
    "norm": ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"),
    "mlp": ("Conv", "Add", "Div", "Erf", "Add", "Mul", "Mul", "Conv", "Add"),
    "convolution": ("Conv", "Add", "Relu"),
    "classifier": ("MatMul", "Add", "Softmax"),
}


@dataclass(frozen=True)
class Step:
    """Nodes that follow each other. `kind` is a key of _RUNS, or the operator of a lone node."""

    kind: str
    nodes: Sequence[ir.Node]

    @property
    def input(self) -> ir.Value:
        return operand(self.nodes[0], 0)

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def linear(self, start: int = 0) -> Linear:
        """The product and the bias at this place in the step. A convolution reads a patch [channel, row, column]."""
        weight, bias = (constant(node, 1) for node in self.nodes[start : start + 2])
        return Linear(weight.flatten(1).T if weight.ndim == 4 else weight, bias.flatten())


def load_network(path: Path) -> ir.Model:
    """The model at our opset, with every constant as an initializer and with an input of any size."""
    model = ir.from_proto(onnx.version_converter.convert_version(load_stock(path), OPSET))
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    model.graph.inputs[0].shape = ir.Shape(["rows", 3, "height", "width"])
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    return model


def steps(nodes: Sequence[ir.Node], kinds: Sequence[str]) -> Iterator[Step]:
    """The nodes in order, with each run of one of these kinds as one step."""
    start = 0
    while start < len(nodes):
        runs = (Step(kind, nodes[start : start + len(_RUNS[kind])]) for kind in kinds)
        step = next(filter(_is_run, runs), Step(nodes[start].op_type, nodes[start : start + 1]))
        yield step
        start += len(step.nodes)


def _is_run(step: Step) -> bool:
    """Whether the operators match, and nothing outside the step reads one of its inner values."""
    inner = (user for node in step.nodes[:-1] for user in node.successors())
    return tuple(node.op_type for node in step.nodes) == _RUNS[step.kind] and set(inner) <= set(step.nodes)


def attributes(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def constant(node: ir.Node, index: int) -> torch.Tensor:
    tensor = operand(node, index).const_value
    assert tensor is not None
    return torch.tensor(tensor.numpy())
