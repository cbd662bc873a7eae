"""What was verified is what runs: in the first sessions, in those that are loaded later, and after a fork."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from hcedge import BundleError, Classifier, InferenceError
from hcedge.backends import ort
from hcedge.backends.batching import run_rows
from hcedge.bundle.index import Bundle

SCORE_CHANGE_AND_FORK = """
import os, sys, pathlib
from hcedge import Classifier
from hcedge.backends.batching import run_rows
import numpy as np
def features(backend):
    return run_rows(backend, "text", {"token_ids": [np.int32([5, 6, 7])], "lengths": [3]})["features"][0]
backend = Classifier(sys.argv[1], "cpu", "fp32", threads=2).backend
before = features(backend)
for path in pathlib.Path(sys.argv[1]).rglob("*.onnx*"):
    path.write_bytes(b"")
if child := os.fork():
    os.waitpid(child, 0)
print(*(np.allclose(features(each), before, atol=1e-5) for each in (backend, backend.single_threaded())), flush=True)
"""


def overwrite(folder):
    for path in folder.rglob("*.data"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))


def rename(folder):
    (folder / "cpu-fp32").rename(folder / "earlier")
    (folder / "cpu-int8").rename(folder / "cpu-fp32")


def open_graphs(folder):
    (variant,) = (variant for variant in Bundle.read(folder).variants if variant.name == "cpu-fp32")
    return {name: variant.graphs[name].open(folder) for name in ("image", "text", "head")}


def text_features(backend):
    rows = {"token_ids": [np.int32([5, 6, 7])], "lengths": [3]}
    return run_rows(backend, "text", rows)["features"][0]


@pytest.fixture
def loads(monkeypatch):
    """The graph and the threads of every session that is opened."""
    opened, open_session = [], ort.open_session

    def watched(path, threads, **options):
        opened.append((path.stem, threads))
        time.sleep(0.01)
        return open_session(path, threads, **options)

    monkeypatch.setattr(ort, "open_session", watched)
    return opened


@pytest.mark.parametrize("change", [overwrite, rename, shutil.rmtree])
def test_a_changed_bundle_never_runs_in_the_twin_or_after_a_fork(bundle_copy, memes, change):
    classifier = Classifier(bundle_copy, "cpu", "fp32", threads=2)
    score, features = classifier.predict(memes[0].image, "tea").score, text_features(classifier.backend)
    change(bundle_copy)
    for forked in (False, True):
        if forked:
            classifier.backend._sessions._abandon()
        assert classifier.predict(memes[0].image, "tea").score == score
        assert classifier.backend.single_threaded() is not classifier.backend
        assert text_features(classifier.backend.single_threaded()) == pytest.approx(features, abs=1e-5)


def test_truncating_the_weights_kills_neither_a_process_nor_its_fork(bundle_copy):
    command = [sys.executable, "-c", SCORE_CHANGE_AND_FORK, bundle_copy]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["True"] * 4


def test_weights_that_change_before_they_are_loaded_are_refused(bundle_copy):
    graphs = open_graphs(bundle_copy)
    overwrite(bundle_copy)
    with pytest.raises(BundleError, match="is damaged"):
        ort.CpuBackend(graphs)


def test_a_lazy_graph_is_loaded_on_first_use_from_what_was_verified(bundle_copy, fp32, loads):
    graph = open_graphs(bundle_copy)["text"]
    backend = ort.CpuBackend({"text": replace(graph, signature=msgspec.structs.replace(graph.signature, lazy=True))}, 2)
    assert loads == []
    overwrite(bundle_copy)
    assert text_features(backend) == pytest.approx(text_features(fp32.backend), abs=1e-5)
    assert loads == [("text", 2)]


def test_the_twin_loads_only_the_graphs_that_it_runs(bundle, loads):
    backend = ort.CpuBackend(open_graphs(bundle), 2)
    loads.clear()
    text_features(backend.single_threaded())
    assert loads == [("text", 1)]


def test_a_graph_of_small_operators_runs_side_by_side_on_one_single_threaded_session(bundle, fp32, loads, monkeypatch):
    graph, expected = open_graphs(bundle)["text"], text_features(fp32.backend)
    signature = msgspec.structs.replace(graph.signature, spreads_runs=True, cpu_run_size=1)
    backend = ort.CpuBackend({"text": replace(graph, signature=signature)}, 2)
    assert text_features(backend.single_threaded()) == pytest.approx(expected, abs=1e-5)
    run, together = backend._run, threading.Barrier(2, timeout=30)
    monkeypatch.setattr(backend, "_run", lambda *arguments: (together.wait(), run(*arguments))[1])
    both = run_rows(backend, "text", {"token_ids": np.int32([[5, 6, 7]] * 2), "lengths": [3, 3]})["features"]
    assert (both[1], loads) == (pytest.approx(expected, abs=1e-5), [("text", 1)])


def test_threads_load_each_graph_once_after_a_fork(bundle, loads):
    backend, together = ort.CpuBackend(open_graphs(bundle), 2), threading.Barrier(6)
    loads.clear()
    backend._sessions._abandon()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: (together.wait(), text_features(backend)), range(6)))
    assert loads == [("text", 2)]


def test_a_lone_call_gets_at_most_eight_threads(bundle, loads):
    backend = ort.CpuBackend({"head": open_graphs(bundle)["head"]}, 16)
    assert (backend.workers, loads) == (16, [("head", 8)])


def test_a_closed_or_failing_backend_raises_a_typed_error(bundle):
    backend = ort.CpuBackend(open_graphs(bundle), 2)
    with pytest.raises(InferenceError, match="text graph"):
        run_rows(backend, "text", {"token_ids": [np.int32([5, 10**9])], "lengths": [2]})
    twin = backend.single_threaded()
    backend.close()
    for closed in (backend, twin):
        with pytest.raises(ValueError, match="closed"):
            text_features(closed)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def stored(store):
    return {path: path.stat().st_ino for path in store.rglob("*") if path.is_file()}


def test_classifiers_and_processes_share_one_read_only_copy(bundle, bundle_copy, store):
    first = Classifier(bundle, "cpu", "fp32")
    files = stored(store)
    Classifier(bundle_copy, "cpu", "fp32")
    subprocess.run(
        [sys.executable, "-c", f"import hcedge; hcedge.Classifier({str(bundle)!r}, 'cpu', 'fp32')"], check=True
    )
    assert stored(store) == files
    (variant,) = (variant for variant in first.bundle.variants if variant.name == "cpu-fp32")
    assert sum(path.stat().st_size for path in files) == sum(file.size for file in variant.files)
    assert {path.stat().st_mode & 0o777 for path in files} == {0o400}


def test_a_cleaned_cache_and_a_deleted_bundle_do_not_break_a_later_load(bundle_copy, fp32, store):
    backend = ort.CpuBackend(open_graphs(bundle_copy), 2)
    for folder in (store.parent, bundle_copy):
        shutil.rmtree(folder)
    assert text_features(backend.single_threaded()) == pytest.approx(text_features(fp32.backend), abs=1e-5)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data + b"x", lambda data: bytes(len(data))])
def test_a_damaged_copy_is_replaced(bundle, store, damage):
    expected = open_graphs(bundle)["text"].path.with_suffix(".onnx.data").read_bytes()
    (path,) = store.rglob("text.onnx.data")
    path.chmod(0o600)
    path.write_bytes(damage(expected))
    assert open_graphs(bundle)["text"].path.with_suffix(".onnx.data").read_bytes() == expected


def test_a_damaged_bundle_is_refused_though_the_store_has_its_files(bundle_copy, store):
    running = Classifier(bundle_copy, "cpu", "fp32")
    files = stored(store)
    overwrite(bundle_copy)
    with pytest.raises(BundleError, match="is damaged"):
        Classifier(bundle_copy, "cpu", "fp32")
    assert stored(store) == files
    running.close()


def test_a_new_copy_removes_only_those_that_nobody_holds(bundle, store):
    graphs = open_graphs(bundle)
    held, dropped = graphs["image"].path, graphs.pop("text").path
    assert [path.exists() for path in (graphs["head"].path, held, dropped)] == [True, True, False]


def test_a_cache_that_cannot_be_written_is_named(bundle, store):
    store.parent.write_text("a file")
    with pytest.raises(BundleError, match="Set HCEDGE_CACHE"):
        Classifier(bundle, "cpu")


def test_without_a_home_the_copies_go_to_a_private_temp_folder(bundle, tmp_path, monkeypatch):
    monkeypatch.delenv("HCEDGE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = open_graphs(bundle)["head"].path
    (root,) = tmp_path.iterdir()
    assert (path.is_relative_to(root), root.stat().st_mode & 0o777) == (True, 0o700)
