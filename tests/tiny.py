"""A tiny random CLIP, and a model and bundle made from it.

`python -m tests.tiny DIR` saves them, for running the runtime's tests where there is no torch.
"""

import json
import sys
from pathlib import Path

import open_clip
import safetensors.torch
import torch

import hcedge_export
from hcedge import write_results
from hcedge_export.drawing import write_samples

CONFIG = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 3, "head_width": 32},
    "text_cfg": {"width": 48, "heads": 3, "layers": 2},
}


def randomise_vectors(module):
    """Fresh gains are all 1 and fresh biases 0, which would hide any mistake in folding them."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return module


def write_clip(folder, **changes):
    torch.manual_seed(0)
    config = CONFIG | changes
    clip = randomise_vectors(open_clip.CLIP(**config))
    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    safetensors.torch.save_file(clip.state_dict(), folder / "open_clip_model.safetensors")
    return folder


def build(folder):
    clip = write_clip(folder / "clip")
    train, test = write_samples(folder / "data", "train", 400), write_samples(folder / "data", "test", 120)
    hcedge_export.train(train, folder / "model", backbone=str(clip), dim=32, cache=folder / "cache")
    hcedge_export.export(folder / "model", folder / "bundle", data=train, check=test, ocr=False, openvino=False)
    write_results(hcedge_export.load_model(folder / "model").reference(), test, folder / "reference.jsonl")
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]))
