from dataclasses import replace

import numpy as np
import pytest
import torch

from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.inference.towers import encode
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.reference import graph_signatures
from hcedge_export.quantize.calibration import quantize_tower
from hcedge_export.quantize.damage import rank_layers
from hcedge_export.quantize.rotation import mean_keeping_rotation, rotate
from hcedge_export.quantize.rounding import round_layer, round_with_feedback
from hcedge_export.towers.description import Linear, describe_towers
from hcedge_export.towers.forward import run_tower

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def expected(model, sample):
    return encode(model.reference().backend, sample.pixels, sample.windows)


@pytest.fixture(scope="module")
def quantized(model, sample):
    return [quantize_tower(tower, sample[:60], [63], CPU)[0] for tower in describe_towers(model.backbone)]


def test_the_rotation_is_orthogonal_and_keeps_the_ones_vector():
    rotation = mean_keeping_rotation(48, torch.Generator().manual_seed(0))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(48))
    torch.testing.assert_close(rotation.sum(dim=0), torch.ones(48))
    assert rotation.abs().max() < 0.7


def test_rotation_and_smoothing_keep_open_clips_features(model, sample, expected, quantized):
    for plain, int8, features in zip(describe_towers(model.backbone), quantized, expected, strict=True):
        for tower in (plain, rotate(plain), int8.with_float(dict(int8.layers()))):
            np.testing.assert_allclose(run_tower(tower, sample, CPU), features, atol=5e-5)


def test_the_graphs_compute_the_int8_arithmetic(model, quantized, sample, expected, tmp_path):
    graphs = {t.name: save_graph(tower_graph(t, CpuDialect), tmp_path / f"{t.name}.onnx") for t in quantized}
    actual = encode(
        CpuBackend(
            {name: GraphFile(graphs[name], signature) for name, signature in graph_signatures(model.backbone).items()}
        ),
        sample.pixels,
        sample.windows,
    )
    for tower, features, exact in zip(quantized, actual, expected, strict=True):
        assert all(layer.codes.abs().max() <= 63 for _, layer in tower.layers())
        assert np.median(np.abs(features - run_tower(tower, sample, CPU).numpy())) < 1e-5
        assert 1e-4 < np.linalg.norm(features - exact) / np.linalg.norm(exact) < 0.03


def test_error_feedback_beats_plain_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 20) @ torch.randn(20, 150) + 0.3 * torch.randn(2000, 150)
    weight = 8 * torch.randn(150, 30)
    codes = round_with_feedback(weight, inputs.T.cov(), torch.full((30,), 63.0))
    assert torch.equal(codes, codes.round())
    assert (inputs @ (codes - weight)).norm() < 0.3 * (inputs @ (weight.round() - weight)).norm()


def test_rounding_is_unbiased_and_survives_dead_channels():
    torch.manual_seed(0)
    inputs, layer = torch.rand(4000, 32) + 5, Linear(torch.randn(32, 8), torch.randn(8))
    inputs[:, 0] = layer.weight[:, 0] = 0
    for rounded in round_layer(layer, inputs, [63, 127]):
        assert (rounded(inputs) - layer(inputs)).mean(dim=0).abs().max() < 0.003


def test_a_spoilt_layer_ranks_first(model, quantized, sample):
    image, text = quantized
    coarse = replace(text.blocks[0].mlp_output, step=30 * text.blocks[0].mlp_output.step)
    text = replace(text, blocks=(replace(text.blocks[0], mlp_output=coarse), *text.blocks[1:]))
    ranking = rank_layers([image, text], model.head, sample, CPU)
    assert (ranking[0], len(set(ranking))) == ("text.0.mlp_output", 20)
