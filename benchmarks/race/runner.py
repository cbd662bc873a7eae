"""The steps of one route. Each route runs them in its own process, so that it shares no memory or threads."""

import itertools
import json
import math
import time

from benchmarks.race.peers import INPUTS, PEERS, STOCK_ROUTE, Peer, RapidOcrFirst
from hcedge import Classifier, Limits
from hcedge.bundle.index import Bundle
from hcedge.evaluation.latency import peak_megabytes
from hcedge.evaluation.parity import saved_scores
from hcedge.host.machine import usable_cores
from hcedge.inference.predictor import BATCH_SIZE, Predictor
from hcedge.inference.score_table import score_memes
from hcedge.inputs.preprocessing import Preprocessor

_route = {"batch_size": BATCH_SIZE}
_LONE_PRACTICE_MEMES = 6


def prepare(model, bundle, data, folder, names, memes, reference):
    """Convert the towers for the peers, and return the reference's results. PyTorch's memory ends with this process."""
    forms = itertools.product({PEERS[name][0] for name in names if name in PEERS}, INPUTS)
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
    if name in PEERS:
        index = Bundle.read(bundle)
        peer = Peer(
            name,
            folder,
            bundle / index.variants[0].graphs["head"].onnx.path,
            {name: graph.signature for name, graph in index.variants[0].graphs.items()},
            pixel_statistics,
            usable_cores(),
        )
        kind = RapidOcrFirst if name == STOCK_ROUTE else Preprocessor
        preprocessor = kind(index.preprocessing, index.load_tokenizer(bundle), Limits())
        _route["predictor"] = Predictor(name, preprocessor, peer, index.outputs)
    else:
        _route["predictor"] = Classifier(bundle, "cpu", name.split()[1].lower())
    singly(pairs)
    return peak_megabytes()


def tune(pairs, batch_sizes):
    """Give a peer its fastest settings, at batch 1 and in bulk. hcedge keeps its defaults."""
    backend = _route["predictor"].backend
    if not isinstance(backend, Peer):
        in_bulk(pairs)
        return f"{backend.workers} x {BATCH_SIZE}"
    alone, bulk = {}, {}
    for workers in {1, usable_cores()}:  # With several workers, a lone call runs its text tower beside the decoding.
        _route["lone_workers"] = _route["bulk_workers"] = workers
        alone[workers] = sum(singly(pairs[:_LONE_PRACTICE_MEMES]))
        for size in batch_sizes:
            _route["batch_size"] = size
            in_bulk(pairs[: workers * size])
            bulk[workers, size] = in_bulk(pairs)[0]
    _route["lone_workers"] = min(alone, key=alone.get)
    _route["bulk_workers"], _route["batch_size"] = min(bulk, key=bulk.get)
    return f"{_route['bulk_workers']} x {_route['batch_size']}"


def singly(pairs):
    """Return the seconds that each meme takes, after one more that wakes the caches."""
    predictor, seconds = _with_workers("lone_workers"), []
    for pair in (pairs[-1], *pairs):
        start = time.perf_counter()
        predictor.infer_batch([pair])
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def in_bulk(pairs):
    """Return the seconds, each meme's scores (NaN if it was refused), and the captions that OCR read."""
    predictor, start = _with_workers("bulk_workers"), time.perf_counter()
    results = list(predictor.predict_many(pairs, batch_size=_route["batch_size"]))
    seconds, refused = time.perf_counter() - start, [math.nan] * len(predictor.outputs)
    scores = [refused if result.error else list(result.scores.values()) for result in results]
    return seconds, scores, ["" if result.error else result.text or "" for result in results]


def _with_workers(setting):
    predictor = _route["predictor"]
    if setting in _route:
        predictor.backend.workers = _route[setting]
    return predictor
