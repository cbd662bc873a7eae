"""A bundle's form for OpenVINO, from the gate to the runtime."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from hcedge import Classifier, DeviceError
from hcedge.backends import devices
from hcedge.bundle.index import Bundle
from hcedge_export import export
from hcedge_export.bundling import gate

pytest.importorskip("hcedge.backends.openvino")

# Any use of a socket is stopped and recorded. The fork ends through `sys.exit`, as a web server's workers do.
ALONE_AND_FORKED = """
import json, os, sys
sockets = []
def refuse(event, _):
    if event.startswith("socket."):
        sockets.append(event)
        raise OSError(event)
sys.addaudithook(refuse)
sys.modules["onnxruntime"] = None
from hcedge import Classifier, Manifest
classifier, pairs = Classifier(sys.argv[1], threads=2), list(Manifest(sys.argv[2]).pairs())[:24]
def scores():
    return [classifier.predict(*pairs[0]).score] + [result.score for result in classifier.predict_many(pairs[1:])]
found = scores()
if not (child := os.fork()):
    sys.exit(0 if max(abs(a - b) for a, b in zip(scores(), found)) < 1e-6 else 3)
print(json.dumps([classifier.device, found, os.waitpid(child, 0)[1], sockets]))
"""
# Each fork is a process in which nothing has been converted yet, and the alarm ends one that hangs.
FIRST_CONVERSIONS = """
import os, signal, threading, numpy
from hcedge.backends.openvino import openvino
def convert(together):
    together.wait()
    openvino.Tensor(numpy.zeros(2, openvino.Type.u8.to_dtype()), shared_memory=True).data
for _ in range(100):
    if not os.fork():
        signal.alarm(10)
        together = threading.Barrier(8)
        threads = [threading.Thread(target=convert, args=[together]) for _ in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads], os._exit(0)
    assert os.wait()[1] == 0
"""


def export_again(tiny, output):
    options = {"targets": ["cpu"], "precisions": ["int8"], "ocr": False, "openvino": True}
    return export(tiny / "model", output, reuse=tiny / "bundle", check=tiny / "data" / "test.jsonl", **options).bundle


@pytest.fixture(scope="module")
def formed(tiny, tmp_path_factory):
    return export_again(tiny, tmp_path_factory.mktemp("openvino") / "bundle")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_it_gives_the_references_scores_whatever_the_batch_and_the_threads(formed, manifest, reference_scores):
    pairs = list(manifest.pairs())[:40]
    with Classifier(formed, "openvino", threads=2) as two, Classifier(formed, "openvino", threads=1) as one:
        assert (two.device, "OpenVINO" in two.backend.hardware) == ("openvino", True)
        together, alone = list(two.infer_many(pairs)), [one.submit(*pair).result() for pair in pairs]
    assert np.abs([each.prediction.score for each in together] - np.array(reference_scores[:40])).mean() < 0.015
    for first, second in zip(together, alone, strict=True):
        np.testing.assert_allclose(first.features.image, second.features.image, atol=1e-5)
        np.testing.assert_allclose(first.features.text, second.features.text, atol=1e-5)


def test_it_needs_no_onnx_runtime_no_vnni_and_no_network_and_survives_a_fork(formed, manifest, tmp_path):
    kept = {name: value for name, value in os.environ.items() if name not in ("CI", "OPENVINO_TELEMETRY_OPTOUT")}
    environment = kept | {"HOME": str(tmp_path), "ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-c", ALONE_AND_FORKED, formed, manifest.path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=True)
    device, scores, fork_status, sockets = json.loads(done.stdout)
    assert (device, fork_status, sockets, list(tmp_path.iterdir())) == ("openvino", 0, [], [])
    assert "do not survive a fork" in done.stderr
    expected = [result.score for result in Classifier(formed, "cpu").predict_many(list(manifest.pairs())[:24])]
    assert np.abs(np.subtract(scores, expected)).mean() < 0.001


def test_two_threads_can_be_the_first_to_convert_an_array():
    subprocess.run([sys.executable, "-c", FIRST_CONVERSIONS], timeout=60, check=True)


def test_no_graph_gets_more_threads_than_were_asked_for(formed):
    backend = Classifier(formed, "openvino", threads=1).backend
    graphs = backend._sessions.get().open.values()
    assert [graph._model.get_property("INFERENCE_NUM_THREADS") for graph in graphs] == [1, 1, 1]


@pytest.mark.parametrize(("wins", "device"), [(True, "openvino"), (False, "cpu")])
def test_auto_takes_it_only_where_it_wins(formed, monkeypatch, wins, device):
    monkeypatch.setattr(devices, "openvino_wins", lambda: wins)
    assert Classifier(formed).device == device


def test_a_form_that_misses_the_gate_is_left_out(tiny, tmp_path, monkeypatch, caplog):
    def subtracting(standard, write=gate.write_openvino_graph):
        path = write(standard)
        path.write_bytes(path.read_bytes().replace(b"\x22\x03Add", b"\x22\x03Sub"))
        return path

    monkeypatch.setattr(gate, "write_openvino_graph", subtracting)
    monkeypatch.setattr(devices, "openvino_wins", lambda: True)
    bundle = export_again(tiny, tmp_path / "bundle")
    assert "gets no form for OpenVINO" in caplog.text
    assert (list(bundle.rglob("*openvino*")), Classifier(bundle).device) == ([], "cpu")
    with pytest.raises(DeviceError, match="no form for OpenVINO"):
        Classifier(bundle, "openvino")


def test_a_graph_that_misses_its_probe_here_is_refused(formed, tmp_path):
    bundle = shutil.copytree(formed, tmp_path / "bundle")
    index = json.loads((bundle / "bundle.json").read_text())
    index["variants"][0]["graphs"]["text"]["probe_limit"] = 1e-9
    (bundle / "bundle.json").write_text(json.dumps(index))
    with pytest.raises(DeviceError, match=r"wrong answers on OpenVINO.*text error"):
        Classifier(bundle, "openvino")


@pytest.mark.parametrize("damage", [lambda data: data, lambda data: data[: len(data) // 2]])
def test_compiled_graphs_are_kept_unless_they_are_damaged(formed, memes, cache, damage):
    expected = Classifier(formed, "openvino").predict(memes[0].image, "tea").score
    (blob,) = cache.rglob("image*.compiled/*")
    damaged = damage(whole := blob.read_bytes())
    blob.unlink()
    blob.write_bytes(damaged)
    written = blob.stat().st_mtime_ns
    assert Classifier(formed, "openvino").predict(memes[0].image, "tea").score == expected
    assert (blob.stat().st_mtime_ns == written) == (damaged == whole)


def test_the_form_adds_no_weights(formed):
    (variant,) = Bundle.read(formed).variants
    assert variant.openvino_parity.status == "passed"
    assert all(graph.openvino.size < 100_000 + graph.weights.size / 10 for graph in variant.graphs.values())
