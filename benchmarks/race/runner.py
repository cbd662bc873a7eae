"""The steps of one route. Each route runs them in its own process, so that it shares no memory or threads."""

import itertools
import json
import math
import time
from functools import partial

from benchmarks.race.peers import INPUTS, PEERS, Peer
from benchmarks.race.readers import RapidOcrFirst
from hcedge import Classifier, Limits
from hcedge.bundle.index import Bundle
from hcedge.evaluation.latency import peak_megabytes
from hcedge.evaluation.parity import saved_scores
from hcedge.host.machine import usable_cores
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import score_memes
from hcedge.inputs.preprocessing import Preprocessor

OURS = {"hcedge FP32": ("cpu", "fp32"), "hcedge INT8": ("cpu", "int8"), "hcedge INT8, OpenVINO": ("openvino", "int8")}
THEN = ", then "
"""With no captions, a peer's name is that of its reader, this, and that of its towers."""

_route = {}
_LONE_TUNING_MEMES = 3


def prepare(model, bundle, data, folder, names, memes, reference):
    """Convert the towers for the peers, and return the reference's results. PyTorch's memory ends with this process."""
    forms = itertools.product({PEERS[name.rpartition(THEN)[2]][0] for name in names if name not in OURS}, INPUTS)
    if missing := [(form, tower) for form, tower in forms if not (folder / form / tower / "done").exists()]:
        from benchmarks.race.converting import Converter

        converter = Converter(model, bundle, data, folder)
        for form, tower in missing:
            converter.make(form, tower)
    if reference:
        results = saved_scores(reference, memes, Bundle.read(bundle).outputs)
    else:
        from hcedge_export import load_model

        results = score_memes(load_model(model).reference(), memes, len(memes))
    backbone = json.loads((model / "model.json").read_text())["backbone"]
    return results, (backbone["mean"], backbone["std"])


def load(name, bundle, folder, pixel_statistics, pairs):
    """Load a route, and return its peak memory at batch 1."""
    reader, _, towers = name.rpartition(THEN)
    if towers in PEERS:
        index = Bundle.read(bundle)
        graphs = index.variants[0].graphs
        signatures = {name: graph.signature for name, graph in graphs.items()}
        peer = Peer(towers, folder, bundle / graphs["head"].onnx.path, signatures, pixel_statistics, usable_cores())
        kind = partial(RapidOcrFirst, reader=reader) if reader else Preprocessor
        preprocessor = kind(index.preprocessing, index.load_tokenizer(bundle), Limits())
        _route["open"] = lambda *settings: Predictor(name, preprocessor, peer.with_settings(*settings), index.outputs)
        _route["lone"] = _route["bulk"] = _route["open"](1, 1)
    else:
        _route["lone"] = _route["bulk"] = Classifier(bundle, *OURS[name])
    singly(pairs)
    return peak_megabytes()


def tune(pairs, batch_sizes):
    """Give a peer its fastest settings, at batch 1 and in bulk. hcedge keeps its defaults.

    Every route then runs all the practice memes both ways, because OpenVINO makes kernels for each shape that it meets.
    """
    if "open" in _route:
        # With several workers, a lone call runs its text tower beside the decoding, and its image tower beside OCR.
        cores, few = usable_cores(), pairs[: usable_cores() * max(batch_sizes)]
        _choose("lone", {(workers, 1) for workers in (1, cores)}, lambda: sum(singly(pairs[:_LONE_TUNING_MEMES])))
        _choose("bulk", set(itertools.product((1, cores), batch_sizes)), lambda: in_bulk(few)[0])
    singly(pairs)
    in_bulk(pairs)
    backend = _route["bulk"].backend
    return f"{backend.workers} x {backend.signatures['image'].cpu_run_size}"


def _choose(use, settings, measure):
    seconds = {}
    for setting in settings:
        _route[use] = predictor = _route["open"](*setting)
        measure()
        seconds[predictor] = measure()
    _route[use] = min(seconds, key=seconds.get)


def singly(pairs):
    """Return the seconds that each meme takes, after one more that wakes the caches."""
    seconds = []
    for pair in (pairs[-1], *pairs):
        start = time.perf_counter()
        _route["lone"].submit(*pair).result()
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def in_bulk(pairs):
    """Return the seconds, each meme's scores (NaN if it was refused), and the captions that OCR read."""
    predictor, start = _route["bulk"], time.perf_counter()
    results = list(predictor.predict_many(pairs))
    seconds, refused = time.perf_counter() - start, [math.nan] * len(predictor.outputs)
    scores = [refused if result.error else list(result.scores.values()) for result in results]
    return seconds, scores, ["" if result.error else result.text or "" for result in results]
