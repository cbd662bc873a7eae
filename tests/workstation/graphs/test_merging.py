from dataclasses import replace

import numpy as np
import pytest

from hcedge import Classifier
from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Bundle
from hcedge.inference.towers import encode_frames
from hcedge_export import export
from hcedge_export.graphs import towers
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect
from hcedge_export.graphs.merging import merge_tokens
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.reference import graph_signatures
from hcedge_export.quantize import schedules
from hcedge_export.towers.description import describe_towers


def test_merging_equal_tokens_is_exact(model, sample, tmp_path):
    """Two colours of 8 patches each, with no positions. Down to 10 tokens, one of each colour is sure to stay."""
    tower = describe_towers(model.backbone)[0]
    positions = tower.embedding.positions[[0] + [1] * 16]
    tower = replace(tower, embedding=replace(tower.embedding, positions=positions))
    halves = np.random.default_rng(0).integers(256, size=(5, 2, 1, 3), dtype=np.uint8).repeat(16, 1).repeat(32, 2)
    plain, merging = (
        CpuBackend(
            {
                "image": GraphFile(
                    save_graph(tower_graph(replace(tower, kept_tokens=kept), CpuDialect), tmp_path / name),
                    graph_signatures(model.backbone)["image"],
                )
            }
        )
        for name, kept in (("plain.onnx", {}), ("merging.onnx", {0: 13, 1: 10}))
    )
    np.testing.assert_allclose(encode_frames(merging, halves), encode_frames(plain, halves), atol=2e-5)
    noise = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    assert np.abs(encode_frames(merging, noise) - encode_frames(plain, noise)).max() > 1e-3


@pytest.mark.parametrize(
    ("growth", "spoilt", "kept"),
    [(1e9, False, {1: 16}), (0.5, False, {}), (1e9, True, {})],
    ids=["chosen", "adds too much error", "misses the gate"],
)
def test_a_schedule_must_be_chosen_and_pass(
    model, training_manifest, manifest, tmp_path, monkeypatch, growth, spoilt, kept
):
    def spoil(graph, x, *rest):
        return merge_tokens(graph, graph.op("Neg", x), *rest)

    monkeypatch.setattr(towers, "merge_tokens", spoil if spoilt else merge_tokens)
    monkeypatch.setattr(schedules, "FEWEST_TOKENS", 10)
    monkeypatch.setattr(schedules, "_ERROR_GROWTH", growth)
    monkeypatch.setattr(schedules, "_SCHEDULES", [{1 / 3: 0.94}, {1 / 3: 0.2}])
    export(model, tmp_path / "out", data=training_manifest, check=manifest, targets=["cpu"], precisions=["int8"])
    (variant,) = Bundle.read(tmp_path / "out").variants
    assert (variant.kept_tokens, variant.float_layers) == (kept, ())
    classifier, pairs = Classifier(tmp_path / "out"), list(manifest.pairs())[:20]
    alone = [classifier.predict(*pair).score for pair in pairs]
    assert [result.score for result in classifier.predict_many(pairs)] == pytest.approx(alone, abs=1e-4)
