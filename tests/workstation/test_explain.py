import json
from dataclasses import replace

import pytest
import torch

from hcedge import ManifestError
from hcedge_export import explain
from hcedge_export.explaining import cluster, direction, tails
from hcedge_export.model.head import Head, HeadShape


def test_the_direction_is_the_gradient_worked_out_by_hand():
    torch.manual_seed(0)
    head = Head(HeadShape("cross", (4, 6), (4, 6), (5,))).eval().requires_grad_(False)
    hidden, output = head.classifier.layers
    slope = output(hidden.bias.relu()).sigmoid()  # of the cross-entropy for label 0, by the logit
    torch.testing.assert_close(direction(head, 1), slope * (output.weight[0] * (hidden.bias > 0)) @ hidden.weight)


def test_tails_are_the_top_and_bottom_share():
    assert tails(torch.arange(-5.0, 15), 0.1).nonzero()[:, 0].tolist() == [0, 1, 18, 19]


@pytest.mark.parametrize("length", [20, 20_000])
def test_planted_clusters_are_found(length):
    torch.manual_seed(0)
    centres = torch.rand(3, length) < 0.5
    kinds = [0] * 12 + [1] * 10 + [2] * 8
    clusters = cluster([centres[kind] ^ (torch.rand(length) < 0.02) for kind in kinds], 3, seed=0)
    assert [sorted(rows) for rows in clusters] == [list(range(12)), list(range(12, 22)), list(range(22, 30))]


def test_explain_groups_the_hateful_memes(cli, tiny, manifest, memes, tmp_path):
    page = tmp_path / "clusters.html"
    clusters = json.loads(
        cli("explain", tiny / "model", manifest.path, "--json", "--report", page, "--embed-memes").stdout
    )["clusters"]
    assert len(clusters) == 15
    assert sorted(name for names in clusters for name in names) == sorted(meme.id for meme in memes if meme.label)
    assert page.read_text().count("<img") == sum(min(len(names), 10) for names in clusters)


def test_without_labels_the_flagged_memes_are_grouped(model, memes, reference_scores, write_manifest):
    unlabelled = write_manifest([replace(meme, label=None) for meme in memes])
    grouped = {meme.id for members in explain(model, unlabelled, clusters=3).clusters for meme in members}
    assert grouped == {meme.id for meme, score in zip(memes, reference_scores, strict=True) if score >= 0.5}
    with pytest.raises(ManifestError, match="lower --clusters"):
        explain(model, write_manifest(memes[:8]))
