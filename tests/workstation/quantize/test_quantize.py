from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from hcedge.backends.ort import open_session
from hcedge.inference.towers import encode
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect, NvidiaDialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.quantize.calibration import quantize_tower
from hcedge_export.quantize.damage import rank_layers
from hcedge_export.quantize.rotation import mean_keeping_rotation, rotate
from hcedge_export.quantize.rounding import round_layer, round_with_feedback
from hcedge_export.towers.description import Int8Linear, Linear, describe_towers
from hcedge_export.towers.forward import run_tower
from tests.towers import saved_features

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


def test_int8_graphs_keep_open_clips_features_for_every_unseen_meme(model, quantized, sample, expected, tmp_path):
    """The error is measured against how far the memes lie from each other, since their features share a large mean."""
    for tower, exact in zip(quantized, expected, strict=True):
        path = save_graph(tower_graph(tower, CpuDialect), tmp_path / f"{tower.name}.onnx")
        errors = np.linalg.norm(saved_features(model.backbone, tower, sample[60:], path) - exact[60:], axis=1)
        spread = np.linalg.norm(exact - exact.mean(axis=0), axis=1).mean()
        assert 1e-3 < errors.mean() / spread < 0.04
        assert errors.max() / spread < 0.15
        assert all(layer.codes.abs().max() <= 63 for _, layer in tower.layers())


@pytest.mark.parametrize("dialect", [CpuDialect, NvidiaDialect])
@pytest.mark.parametrize("zero_point", [0, 20, 128])
def test_an_int8_product_equals_whole_number_arithmetic(dialect, zero_point, tmp_path):
    """The inputs lie near known points of the grid, and some past its ends, so integers give the exact result."""
    random = np.random.default_rng(zero_point)
    levels, codes = random.integers(-30, 286, (9, 64)), random.integers(-63, 64, (64, 24), dtype=np.int8)
    scales, bias = random.uniform(0.01, 0.02, 24).astype(np.float32), random.normal(size=24).astype(np.float32)
    unused = torch.zeros(64, 24), torch.zeros(24)
    layer = Int8Linear(*unused, 0.25, zero_point, *map(torch.tensor, (codes, scales, bias)))
    graph = dialect("product")
    product = graph.linear(graph.input("x", ir.DataType.FLOAT, [9, 64]), layer)
    session = open_session(save_graph(graph.finish(product, "y", [9, 24]), tmp_path / "product.onnx"), 1)
    x = np.float32(0.25 * (levels - zero_point + random.uniform(-0.4, 0.4, levels.shape)))
    exact = (levels.clip(0, 255) - zero_point) @ codes.astype(np.int64) * 0.25 * scales + bias
    np.testing.assert_allclose(session.run(None, {"x": x})[0], exact, atol=1e-3)
    np.testing.assert_allclose(layer(torch.tensor(x)), exact, atol=1e-3)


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
