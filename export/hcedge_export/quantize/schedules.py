"""Choosing how many patch tokens an INT8 image tower can merge away, and after which blocks.

The merging itself is in `graphs/merging.py`, and follows Token Merging (ToMe; Bolya et al., 2023).
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from hcedge.arrays import Floats
from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.host.progress import log, progress
from hcedge.inference.towers import encode_frames, encode_windows
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuInt8Dialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.reference import Model, graph_signatures
from hcedge_export.towers.description import Tower
from hcedge_export.towers.forward import Sample

FEWEST_TOKENS = 150  # ViT-B/32 has 50 tokens, and merging any of them moves its scores too far.

_MEMES = 48
_ERROR_GROWTH = 2  # Merging may at most double the logit error of INT8 alone.
_SHARE_OF_LIMIT = 2 / 3  # The rest of the gate's limit is left for memes that are unlike the calibration set.
# Each schedule maps a share of the tower's depth to the share of tokens kept from there on. The strongest is first.
_SCHEDULES = ({1 / 2: 0.84, 2 / 3: 0.64}, {0.6: 0.7})


def choose_schedule(model: Model, towers: Sequence[Tower], sample: Sample, limit: float) -> Tower | None:
    """Return the image tower with the strongest schedule whose mean score difference is well within `limit`, or None.

    The error in the logits is bounded too. Calibration memes are often the head's training memes, whose scores are so
    near 0 or 1 that they would hide the damage. Schedules are tried on the last memes of the sample, because a tower
    with this many tokens is calibrated on the first hundred at most.

    A tower with attention pooling is never merged, because it has no class token to say which tokens matter least.
    """
    image, text = towers
    if image.pooling or len(image.embedding.positions) < FEWEST_TOKENS:
        return None
    memes = sample[-_MEMES:]
    reference = model.reference().backend
    frames = [encode_frames(reference, frame[None]) for frame in progress(memes.pixels, "Features for merging")]
    expected = _logits(model, np.concatenate(frames), encode_windows(reference, memes.windows))
    captions = _features(model, text, memes)

    def errors(tower: Tower) -> tuple[float, float]:
        logits = _logits(model, _features(model, tower, memes), captions)
        difference = (logits.sigmoid() - expected.sigmoid()).abs().mean(dim=0).max()
        return float((logits - expected).abs().mean()), float(difference)

    alone = max(errors(image)[0], 1e-9)
    for candidate in _candidates(image):
        error, difference = errors(candidate)
        message = "Merging to %s tokens by block: mean score difference %.4f, and %.2f times INT8's logit error"
        log.info(message, candidate.kept_tokens, difference, error / alone)
        if difference <= _SHARE_OF_LIMIT * limit and error <= _ERROR_GROWTH * alone:
            return candidate
    return None


def _candidates(tower: Tower) -> Iterator[Tower]:
    tokens, blocks = len(tower.embedding.positions), len(tower.blocks)
    for schedule in _SCHEDULES:
        kept = {round(depth * blocks): round(share * tokens) for depth, share in schedule.items()}
        yield replace(tower, kept_tokens={block: count for block, count in kept.items() if block < blocks - 1})


def _features(model: Model, tower: Tower, memes: Sample) -> Floats:
    with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
        path = save_graph(tower_graph(tower, CpuInt8Dialect), Path(folder) / "tower.onnx")
        backend = CpuBackend({tower.name: GraphFile(path, graph_signatures(model.backbone)[tower.name])})
        if tower.name == "text":
            return encode_windows(backend, memes.windows)
        return np.concatenate([encode_frames(backend, frame[None]) for frame in progress(memes.pixels, "Merging")])


@torch.no_grad()
def _logits(model: Model, image: Floats, text: Floats) -> torch.Tensor:
    return model.head.eval().forward(torch.tensor(image), torch.tensor(text))
