"""Comparing a backbone's graphs and tokens with open_clip."""

import open_clip

from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.inference.towers import encode_frames, encode_windows
from hcedge.inputs.disguises import undisguise
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect, Dialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.reference import graph_signatures


def saved_features(backbone, tower, sample, path):
    backend = CpuBackend({tower.name: GraphFile(path, graph_signatures(backbone)[tower.name])}, 1)
    return encode_frames(backend, sample.pixels) if tower.name == "image" else encode_windows(backend, sample.windows)


def graph_features(backbone, tower, sample, folder):
    """The features from standard operators, and then from the CPU provider's own."""
    for dialect in (Dialect, CpuDialect):
        yield saved_features(backbone, tower, sample, save_graph(tower_graph(tower, dialect), folder / "tower.onnx"))


def is_disguised(caption):
    """hcedge undoes look-alike and invisible characters on purpose, and open_clip does not."""
    repaired = open_clip.tokenizer.basic_clean(caption)
    return undisguise(repaired) != repaired
