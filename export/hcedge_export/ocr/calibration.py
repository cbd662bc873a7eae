"""Rounding an OCR network's products to INT8, with the SmoothQuant and GPTQ steps that the towers use."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from hcedge.arrays import Pixels
from hcedge.backends.ort import open_session
from hcedge.inputs.ocr.stock import normalised
from hcedge_export.graphs.builder import save_graph
from hcedge_export.ocr.source import Step, constant, operand
from hcedge_export.quantize.rounding import round_layer
from hcedge_export.quantize.smoothing import Smoothing
from hcedge_export.towers.description import Int8Linear, Linear

_ROWS_PER_LAYER = 12_000
_PRODUCTS = ("Conv", "MatMul")


@dataclass(frozen=True)
class Calibration:
    """What the network's products read on sample images. Values are keyed by their name in the source model."""

    patches: dict[ir.Node, Tensor]
    """For each product, a sample of its inputs [rows, channels x kernel]."""
    peaks: dict[ir.Value, Tensor]
    """For the input and the output of each step, the largest magnitude of each channel."""
    largest_code: int

    def smoothed(self, step: Step, start: int) -> tuple[Tensor, Int8Linear]:
        """The factors for a product's input channels, and the INT8 layer that reads the result."""
        layer, inputs = step.linear(start), self.patches[step.nodes[start]]
        smoothing = Smoothing.fit(inputs, layer, centre=False)
        return 1 / smoothing.scale, self.rounded(smoothing.absorb(layer), smoothing(inputs))

    def rounded(self, layer: Linear, inputs: Tensor) -> Int8Linear:
        return round_layer(layer, inputs, [self.largest_code])[0]


@torch.no_grad()
def calibrate(model: ir.Model, steps: Sequence[Step], samples: Sequence[Pixels], largest_code: int) -> Calibration:
    """Run the FP32 model on samples [height, width, 3], and record what these steps read and write."""
    products = [node for step in steps for node in step.nodes if node.op_type in _PRODUCTS]
    ends = list(dict.fromkeys(value for step in steps for value in (step.input, step.output)))
    tapped = list(dict.fromkeys([*(operand(node, 0) for node in products), *ends]))
    outputs = list(model.graph.outputs)
    model.graph.outputs[:] = tapped
    with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
        session = open_session(save_graph(model, Path(folder) / "tapped.onnx"), torch.get_num_threads())
        model.graph.outputs[:] = outputs
        patches, peaks = defaultdict(list), defaultdict(list)
        generator = torch.Generator().manual_seed(0)
        pixels = sum(sample.size for sample in samples)
        for sample in samples:
            arrays = session.run(None, {model.graph.inputs[0].name: normalised(sample[None])})
            values = dict(zip(tapped, map(torch.from_numpy, arrays), strict=True))
            for node in products:
                rows = _ROWS_PER_LAYER * sample.size // pixels + 1
                patches[node].append(_sample_patches(node, values[operand(node, 0)], rows, generator))
            for value in (value for value in ends if values[value].ndim == 4):
                peaks[value].append(values[value].abs().amax(dim=(0, 2, 3)))
        del session
    return Calibration(
        {node: torch.cat(rows) for node, rows in patches.items()},
        {value: torch.stack(rows).amax(dim=0) for value, rows in peaks.items()},
        largest_code,
    )


def _sample_patches(product: ir.Node, x: Tensor, count: int, generator: torch.Generator) -> Tensor:
    if product.op_type == "MatMul":
        x = x[0].T[None, :, None]
    *_, tall, wide = constant(product, 1).shape if product.op_type == "Conv" else (1, 1)
    windows = x[0].unfold(1, tall, 1).unfold(2, wide, 1).permute(1, 2, 0, 3, 4)  # [y, x, channels, tall, wide]
    height, width = windows.shape[:2]
    chosen = torch.randperm(height * width, generator=generator)[:count]
    return windows[chosen // width, chosen % width].flatten(1)
