"""What a released version wrote must open in every later one. Never edit the files of an old version."""

import json
import shutil
from pathlib import Path

import msgspec
import onnx
import safetensors.torch
import torch

from hcedge.bundle.index import Bundle
from hcedge_export import load_model
from hcedge_export.model.backbone import load_backbone
from tests.tiny import write_clip

VERSION_1 = Path(__file__).parents[1] / "formats" / "1"
HEAD_1 = {
    "image_projection.0": (32, 64),
    "text_projection.0": (32, 48),
    "classifier.0": (32, 32),
    "classifier.1": (1, 32),
}


def test_a_version_1_bundle_index_opens_whole():
    written = json.loads((VERSION_1 / "bundle.json").read_text())
    assert json.loads(msgspec.json.encode(Bundle.read(VERSION_1))) == written


def test_the_runtime_feeds_version_1_graphs(bundle):
    names = {}
    for path in (bundle / "cpu-int8" / "image.onnx", bundle / "cpu-int8" / "text.onnx", bundle / "head.onnx"):
        graph = onnx.load(path, load_external_data=False).graph
        names[path.stem] = [value.name for value in (*graph.input, *graph.output)]
    assert names == {
        "image": ["pixels", "features"],
        "text": ["token_ids", "lengths", "features"],
        "head": ["image_features", "text_features", "scores"],
    }


def test_a_version_1_model_folder_opens(tmp_path):
    """Its weights are all 0.5, so that no weights file is stored."""
    towers = {
        name: torch.full_like(w, 0.5)
        for name, w in load_backbone(str(write_clip(tmp_path / "clip"))).clip.state_dict().items()
    }
    head = {f"{name}.weight": torch.full(shape, 0.5) for name, shape in HEAD_1.items()}
    head |= {f"{name}.bias": torch.full(shape[:1], 0.5) for name, shape in HEAD_1.items()}
    folder = shutil.copytree(VERSION_1, tmp_path / "model")
    safetensors.torch.save_file(towers, folder / "towers.safetensors")
    safetensors.torch.save_file(head, folder / "head.safetensors")
    model = load_model(folder)
    assert (model.head.shape.fusion, model.outputs[0].name, len(model.trained_on)) == ("align", "hateful", 2)
