"""The graphs for a GPU against the networks that they are written from, on small generated ones."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from hcedge.backends.ort import open_session
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import Dialect
from hcedge_export.ocr import OcrExport
from hcedge_export.ocr.source import load_network
from hcedge_export.ocr.writer import FloatWriter, PaddedLineWriter

# ONNX Runtime 1.23 registers no CUDA kernel for these at opset 19, in `cuda_execution_provider.cc`.
ON_THE_CPU = {"AveragePool", "Pad", "Resize"}
NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


def written(writer, nodes, folder):
    """Return the source's function of uint8 pixels, that of the written graph, and the written graph's operators."""
    text = f'<ir_version: 10, opset_import: ["": 19]> source (float[n, 3, h, w] x) => (float[a, b, c, d] y) {{{nodes}}}'
    onnx.save(onnx.parser.parse_model(text), folder / "source.onnx")
    graph = Dialect("written")
    pixels = graph.input("pixels", ir.DataType.UINT8, ["batch", "height", "width", 3])
    model = graph.finish(writer(load_network(folder / "source.onnx"), graph).write(pixels, [0, 0, 0, 3]), "y", "abcd")
    source, ours = open_session(folder / "source.onnx", 1), open_session(save_graph(model, folder / "ours.onnx"), 1)
    return (
        lambda rows: source.run(None, {"x": np.float32(rows.transpose(0, 3, 1, 2) / 127.5 - 1)})[0],
        lambda rows: ours.run(None, {"pixels": rows})[0],
        {node.op_type for node in model.graph},
    )


def noise(height, width):
    return np.random.default_rng(0).integers(1, 256, (2, height, width, 3), np.uint8)


@pytest.mark.parametrize(
    "mean", ["mean = GlobalAveragePool(x)", "axes = Constant<value = int64[2] {2, 3}>() mean = ReduceMean(x, axes)"]
)
def test_padding_is_left_out_of_a_mean_however_it_is_spelled(mean, tmp_path):
    source, ours, _ = written(PaddedLineWriter, f"{mean} y = Add(x, mean)", tmp_path)
    lines = noise(6, 16)
    padded = np.pad(lines, [(0, 0), (0, 0), (0, 48), (0, 0)])
    np.testing.assert_allclose(ours(padded)[..., :16], source(lines), atol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        *(f's = Constant<value = float[4] {{1, 1, {n}, {n}}}>() y = Resize<{NEAREST}>(x, "", s)' for n in (2, 8)),
        *(f"y = AveragePool<kernel_shape = {cell}, strides = {cell}>(x)" for cell in ([3, 2], [1, 4])),
    ],
)
def test_operators_that_would_run_on_the_cpu_are_replaced_by_equal_ones(nodes, tmp_path):
    source, ours, operators = written(FloatWriter, nodes, tmp_path)
    assert not operators & ON_THE_CPU
    for rows in (noise(3, 8), noise(7, 11)):
        np.testing.assert_allclose(ours(rows), source(rows), atol=1e-5)


def test_no_operator_of_the_real_networks_would_run_on_the_cpu(tmp_path):
    pytest.importorskip("rapidocr")
    for graph in OcrExport(threads=1).write_graphs(tmp_path, "nvidia", "fp32").values():
        assert not {node.op_type for node in ir.load(graph.path).graph} & ON_THE_CPU
