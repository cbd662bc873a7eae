"""Each graph's form for OpenVINO, against the graph that it is translated from on ONNX Runtime."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hcedge.backends.batching import run_rows
from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.ocr import DETECTOR, RECOGNISER
from hcedge.inference.towers import text_rows
from hcedge.inputs.ocr.networks import INPUT, LINE_HEIGHT, OUTPUT, in_steps
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export.bundling.selection import load_sample
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuInt8Dialect
from hcedge_export.graphs.openvino import write_openvino_graph
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.reference import default_preprocessing, graph_signatures
from hcedge_export.ocr import OcrExport
from hcedge_export.ocr.samples import drawn_page
from hcedge_export.quantize.calibration import quantize_tower
from hcedge_export.towers.description import describe_towers
from tests.tiny_siglip import write_siglip

OpenVinoBackend = pytest.importorskip("hcedge.backends.openvino").OpenVinoBackend


def on_both(graph, rows, output):
    form = replace(graph, source=write_openvino_graph(graph.path))
    backends = CpuBackend({"graph": graph}, 1), OpenVinoBackend({"graph": form}, 1)
    return [np.array(run_rows(backend, "graph", rows)[output]) for backend in backends]


@pytest.mark.parametrize("case", ["class token's gain", "merged tokens", "SigLIP image", "SigLIP text"])
def test_a_tower_keeps_its_features(case, model, memes, tmp_path):
    backbone = load_backbone(str(write_siglip(tmp_path / "siglip"))) if "SigLIP" in case else model.backbone
    sample = load_sample(memes[:16], Preprocessor(default_preprocessing(backbone), backbone.tokenizer), [])
    (tower,) = quantize_tower(describe_towers(backbone)["text" in case], sample, [63], torch.device("cpu"))
    if case == "merged tokens":
        tower = replace(tower, kept_tokens={0: 14, 1: 11})
    elif "gain" in case:
        tower = replace(tower, blocks=(replace(tower.blocks[0], class_token_gain=3.0), *tower.blocks[1:]))
    elif case == "SigLIP image":  # Its tokens then pass the grid, so each is scaled by a factor of its own.
        loud = replace(tower.blocks[0], hidden_gain=4 * tower.blocks[0].hidden_gain)
        tower = replace(tower, blocks=(loud, *tower.blocks[1:]))
    path = save_graph(tower_graph(tower, CpuInt8Dialect), tmp_path / "tower.onnx")
    rows = text_rows(sample.windows) if tower.name == "text" else {"pixels": sample.pixels}
    expected, found = on_both(GraphFile(path, graph_signatures(backbone)[tower.name]), rows, "features")
    spread = np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean()
    assert np.linalg.norm(found - expected, axis=1).mean() < 0.02 * spread


def test_ocr_finds_and_reads_the_same(tmp_path):
    pytest.importorskip("rapidocr")
    graphs = OcrExport(threads=1).write_graphs(tmp_path, "cpu", "int8")
    page = np.maximum(np.asarray(drawn_page(9)), 1)
    expected, found = on_both(graphs[DETECTOR], {INPUT: [page[:192, :256]]}, OUTPUT)
    assert np.sum((expected > 0.5) != (found > 0.5)) < 0.05 * np.sum(expected > 0.5)
    expected, found = on_both(graphs[RECOGNISER], {INPUT: [in_steps(page[84 : 84 + LINE_HEIGHT, :280])]}, OUTPUT)
    sure = expected[..., 1] > 0.9
    assert np.count_nonzero(expected[sure][:, 0]) > 5
    np.testing.assert_allclose(found[sure], expected[sure], atol=0.1)
