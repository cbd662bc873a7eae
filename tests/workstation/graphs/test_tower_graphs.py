"""Packed captions on the CPU, and the fused graphs for the CUDA provider."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hcedge.backends.ort import open_session
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export.bundling.selection import load_sample
from hcedge_export.graphs.builder import save_graph, weights_path
from hcedge_export.graphs.cuda import write_cuda_graph
from hcedge_export.graphs.dialects import CpuDialect, NvidiaDialect
from hcedge_export.graphs.half import to_half
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.reference import default_preprocessing
from hcedge_export.towers.description import Linear, describe_towers
from hcedge_export.towers.forward import run_tower
from tests.tiny_siglip import write_siglip
from tests.towers import graph_features, saved_features

CPU = torch.device("cpu")
START, END = 49406, 49407


@pytest.fixture(scope="module")
def packed(model, tmp_path_factory):
    text = describe_towers(model.backbone)[1]
    return open_session(save_graph(tower_graph(text, CpuDialect), tmp_path_factory.mktemp("packed") / "text.onnx"), 1)


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return load_backbone(str(write_siglip(tmp_path_factory.mktemp("siglip") / "backbone")))


def write_half(tower, sample, path):
    graph = tower_graph(tower, NvidiaDialect)
    assert to_half(graph, sample.graph_inputs(tower)) == []
    return save_graph(graph, path)


@given(st.lists(st.integers(0, 75), min_size=1, max_size=6), st.integers(0, 1000))
def test_packed_captions_see_neither_each_other_nor_the_padding(model, packed, sizes, seed):
    ids = np.random.default_rng(seed).integers(START, size=(len(sizes), 77), dtype=np.int32)  # the padding is noise
    ids[:, 0], ids[range(len(sizes)), np.add(sizes, 1)] = START, END
    lengths = np.int32(sizes) + 2
    (features,) = packed.run(None, {"token_ids": ids[:, : lengths.max()], "lengths": lengths})
    np.testing.assert_allclose(features, model.backbone.clip.encode_text(torch.tensor(ids).long()), atol=2e-5)


@pytest.mark.parametrize("family", ["CLIP", "SigLIP"])
def test_the_cuda_graphs_are_fused_and_share_the_weights_file(family, model, siglip, memes, tmp_path):
    backbone = siglip if family == "SigLIP" else model.backbone
    sample = load_sample(memes[:6], Preprocessor(default_preprocessing(backbone), backbone.tokenizer), [])
    for tower in describe_towers(backbone):
        standard = write_half(tower, sample, tmp_path / f"{tower.name}.onnx")
        weights = weights_path(standard).read_bytes()
        fused = write_cuda_graph(tower, standard)
        features = saved_features(backbone, tower, sample, fused)
        np.testing.assert_allclose(features, run_tower(tower, sample, CPU), atol=0.02)

        graph, blocks = ir.load(fused).graph, len(tower.blocks)
        counts, whole_blocks = Counter(node.op_type for node in graph), blocks - (tower.pooling is None)
        assert (counts["Attention"], counts["SkipLayerNormalization"]) == (whole_blocks, blocks + whole_blocks)
        assert (counts["Cast"], counts["Pad"]) == (2, 0)  # one input and the output
        inline = [
            v.const_value for v in graph.initializers.values() if not isinstance(v.const_value, ir.ExternalTensor)
        ]
        assert max(tensor.size for tensor in inline) <= 4 * tower.width
        assert weights_path(standard).read_bytes() == weights


def test_tanh_gelu_keeps_a_large_input_within_fp16(siglip, memes, tmp_path):
    """Its cube would overflow from 40 on."""
    text = describe_towers(siglip)[1]
    layer = text.blocks[0].mlp_input
    loud = replace(text.blocks[0], mlp_input=Linear(layer.weight, layer.bias + 300 * torch.eye(1, len(layer.bias))[0]))
    text = replace(text, blocks=(loud, *text.blocks[1:]))
    sample = load_sample(memes[:2], Preprocessor(default_preprocessing(siglip), siglip.tokenizer), [])
    features = saved_features(siglip, text, sample, write_half(text, sample, tmp_path / "text.onnx"))
    np.testing.assert_allclose(features, run_tower(text, sample, CPU), atol=0.02)


def test_a_gain_on_the_class_token_leaves_the_features_alone(model, sample, tmp_path):
    tower, blocks = describe_towers(model.backbone)[0], []
    for block in tower.blocks:
        output, zero = block.mlp_output, Linear(torch.zeros(tower.width, 1), torch.zeros(1))
        unbiased, bias = Linear(output.weight, 0 * output.bias), Linear(torch.zeros(1, tower.width), output.bias)
        blocks.append(replace(block, class_token_gain=3.0, mlp_output=unbiased, outliers=(zero, bias)))
    boosted, expected = replace(tower, blocks=tuple(blocks)), run_tower(tower, sample[:3], CPU)
    for features in (
        run_tower(boosted, sample[:3], CPU),
        *graph_features(model.backbone, boosted, sample[:3], tmp_path),
    ):
        np.testing.assert_allclose(features, expected, atol=2e-5)
