"""The OCR graphs of each variant, against the published models that they are written from."""

import numpy as np
import onnx_ir as ir
import pytest

from hcedge.backends.ort import CpuBackend
from hcedge.backends.probes import probe_errors
from hcedge.backends.trt.library import load_library
from hcedge.bundle.ocr import DETECTOR, RECOGNISER
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr import bundled_reader, full_precision_reader
from hcedge_export.ocr import OcrExport
from hcedge_export.ocr.samples import drawn_page
from tests.lettering import lettered

pytest.importorskip("rapidocr")

CAPTION = "When the tea is ready\nand the cake is gone\n(again) at 10:45"
MEME = lettered(((20, 20), CAPTION), size=(480, 320))


@pytest.fixture(scope="module")
def export():
    return OcrExport(threads=1)


@pytest.fixture(scope="module")
def graphs(export, tmp_path_factory):
    variants = [("cpu", "fp32"), ("cpu", "int8"), ("nvidia", "fp16")]
    return {
        precision: export.write_graphs(tmp_path_factory.mktemp("ocr"), target, precision)
        for target, precision in variants
    }


def reader_of(export, graphs, *, bucketed=False):
    backend = CpuBackend(graphs, 2)
    backend.max_batch = 2 if bucketed else None  # Rows are then batched and padded as they are for a GPU.
    return bundled_reader(backend, export.settings, None)


def lines_of_two_widths():
    pixels = np.maximum(np.asarray(drawn_page(9)), 1)
    return [pixels[178:218, :104], pixels[84:124, :280]]


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16"])
def test_every_variant_reads_the_caption(export, graphs, precision):
    assert reader_of(export, graphs[precision], bucketed=precision == "fp16").read([Frame(MEME)], Limits()) == CAPTION


def test_fp32_gives_the_published_models_outputs(export, graphs):
    ours, published = reader_of(export, graphs["fp32"]).run, full_precision_reader(1).run
    for name, images in ((DETECTOR, [np.asarray(drawn_page(9))[:128]]), (RECOGNISER, lines_of_two_widths())):
        for actual, expected in zip(ours(name, images), published(name, images), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_a_gpus_padding_changes_no_output(export, tmp_path):
    padded = reader_of(export, export.write_graphs(tmp_path, "nvidia", "fp32"), bucketed=True).run
    lines = lines_of_two_widths()
    for actual, expected in zip(
        padded(RECOGNISER, lines), full_precision_reader(1).run(RECOGNISER, lines), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("precision", "dtype"), [("int8", ir.DataType.INT8), ("fp16", ir.DataType.FLOAT16)])
def test_nearly_all_weights_have_the_variants_type(graphs, precision, dtype):
    for graph in graphs[precision].values():
        weights = [value.const_value for value in ir.load(graph.path).graph.initializers.values()]
        assert sum(w.size for w in weights if w.dtype == dtype) > 0.8 * sum(w.size for w in weights)


def test_the_probes_hold_text_and_pass_in_fp16(export, graphs):
    probes = export.probes()
    assert (probes[DETECTOR]["found"] > 0.9).any()
    assert probes[RECOGNISER]["found"][..., 0].any()
    arrays = {f"{graph}.{name}": array for graph, named in probes.items() for name, array in named.items()}
    names = {graph: {name: f"{graph}.{name}" for name in named} for graph, named in probes.items()}
    assert max(probe_errors(CpuBackend(graphs["fp16"], 1), arrays, names).values()) < 0.02


def test_tensorrt_rtx_builds_the_fp16_engines(graphs):
    pytest.importorskip("tensorrt_rtx")
    library = load_library()
    for graph in graphs["fp16"].values():
        signature = graph.signature
        ranges = {name: (axis.smallest, axis.typical, axis.buckets[-1]) for name, axis in signature.axes.items()}
        shapes = tuple(
            signature.input_shapes(rows, {name: sizes[index] for name, sizes in ranges.items()})["pixels"]
            for index, rows in enumerate((1, 1, signature.max_batch))
        )
        assert bytes(library.build(graph.path, [{"pixels": shapes}], 1024, None)[1:4]) == b"trt"
