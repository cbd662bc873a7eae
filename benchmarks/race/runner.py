"""One route, in a process of its own, so that its memory and its threads are its own."""

import time

from benchmarks.race.peers import INPUTS, PEERS, Peer
from hcedge import Classifier, Limits
from hcedge.bundle.index import Bundle
from hcedge.evaluation.latency import peak_megabytes
from hcedge.evaluation.parity import saved_scores
from hcedge.host.machine import usable_cores
from hcedge.inference.predictor import BATCH_SIZE, Predictor
from hcedge.inference.score_table import score_memes
from hcedge.inputs.preprocessing import Preprocessor

_route = {"batch_size": BATCH_SIZE}


def prepare(model, bundle, data, folder, names, memes, reference):
    """Convert the towers for the peers, and give the reference's scores. PyTorch's memory goes with this process."""
    from benchmarks.race.converting import Converter
    from hcedge_export import load_model

    converter, loaded = Converter(model, bundle, data, folder), load_model(model)
    for form in (PEERS[name][0] for name in names if name in PEERS):
        for tower in INPUTS:
            converter.make(form, tower)
    run = (
        saved_scores(reference, memes, loaded.outputs)
        if reference
        else score_memes(loaded.reference(), memes, len(memes))
    )
    return run.scores, (loaded.backbone.spec.mean, loaded.backbone.spec.std)


def load(name, bundle, folder, pixel_statistics, pairs):
    """Gives the peak memory at batch 1."""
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
        preprocessor = Preprocessor(index.preprocessing, index.load_tokenizer(bundle), Limits())
        _route["predictor"] = Predictor(name, preprocessor, peer, index.outputs)
    else:
        _route["predictor"] = Classifier(bundle, "cpu", name.split()[1].lower())
    singly(pairs)
    return peak_megabytes()


def tune(pairs, batch_sizes):
    """Give a peer its fastest bulk setting. hcedge keeps its defaults."""
    backend, seconds = _route["predictor"].backend, {}
    if isinstance(backend, Peer):
        for setting in ((workers, size) for workers in {1, usable_cores()} for size in batch_sizes):
            backend.workers, _route["batch_size"] = setting
            in_bulk(pairs[: setting[0] * setting[1]])
            seconds[setting] = in_bulk(pairs)[0]
        backend.workers, _route["batch_size"] = min(seconds, key=seconds.get)
    in_bulk(pairs)
    return f"{backend.workers} x {_route['batch_size']}"


def singly(pairs):
    """The seconds of each meme, after one to wake the caches."""
    seconds = []
    for pair in (pairs[-1], *pairs):
        start = time.perf_counter()
        _route["predictor"].predict(*pair)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def in_bulk(pairs):
    start = time.perf_counter()
    results = _route["predictor"].predict_many(pairs, batch_size=_route["batch_size"])
    scores = [list(result.scores.values()) for result in results]
    return time.perf_counter() - start, scores
