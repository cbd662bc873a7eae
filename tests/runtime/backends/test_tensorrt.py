"""The TensorRT backend on strict stand-ins. `tests/gpu` has the same questions for real hardware."""

import gc
import importlib.machinery
import json
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hcedge
from hcedge import Classifier, DeviceError, EngineOptions
from hcedge.backends.trt.library import load_library
from tests.standins import tensorrt
from tests.standins.driver import CUresult

GRAPHS = ["image", "text", "head"]


@pytest.fixture(autouse=True)
def world(monkeypatch, tmp_path):
    world = tensorrt._World()
    monkeypatch.setattr(tensorrt, "_world", world)
    monkeypatch.setattr(tensorrt, "__spec__", importlib.machinery.ModuleSpec("tensorrt", None))
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", world.driver)
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path / "cache"))
    load_library.cache_clear()
    yield world
    load_library.cache_clear()
    gc.collect()
    assert (world.driver._alive(), len(world.objects)) == (0, 0), "something on the GPU was never freed"


@pytest.fixture
def pairs(memes):
    return [(meme.image, "tea and cake " * (row % 7) ** 2 + meme.caption) for row, meme in enumerate(memes[:45])]


def scores(classifier, pairs, **options):
    return [result.score for result in classifier.predict_many(pairs, **options)]


def built(world):
    graphs = [graph for graph, _ in world.builds]
    world.builds.clear()
    return graphs


@pytest.mark.parametrize(("max_batch", "batch_size"), [(8, 32), (1, 3), (5, 7)])
def test_scores_are_those_of_the_graphs(bundle, pairs, max_batch, batch_size):
    expected = scores(Classifier(bundle, "cpu", "fp16", target="nvidia"), pairs)
    with Classifier(bundle, "tensorrt", engine_options=EngineOptions(max_batch)) as classifier:
        assert scores(classifier, pairs, batch_size=batch_size) == pytest.approx(expected, abs=1e-3)


def test_auto_prefers_tensorrt_in_fp16_and_says_what_it_does(bundle, caplog):
    caplog.set_level(logging.INFO, "hcedge")
    with Classifier(bundle) as classifier:
        assert (classifier.device, classifier.variant) == ("tensorrt:0", "nvidia-fp16")
    assert "Building a TensorRT 10.3.0 engine" in caplog.text
    assert "Running nvidia-fp16 on Stand-in (sm_87), TensorRT 10.3.0" in caplog.text


def test_an_absent_gpu_is_passed_over_only_by_auto(bundle, world, caplog):
    caplog.set_level(logging.INFO, "hcedge")
    with pytest.raises(DeviceError, match="no GPU 3"):
        Classifier(bundle, "tensorrt:3")
    world.driver._failing["cuInit"] = CUresult.CUDA_ERROR_NO_DEVICE
    with pytest.raises(DeviceError, match="CUDA_ERROR_NO_DEVICE"):
        Classifier(bundle, "tensorrt")
    assert Classifier(bundle).device == "cpu"
    assert "Not tensorrt: no working NVIDIA driver" in caplog.text


def test_a_warm_call_is_three_graph_launches_with_the_towers_side_by_side(bundle, memes, world):
    with Classifier(bundle) as classifier:
        world.driver._calls.clear()
        world.driver._most_busy_streams = 0
        classifier.predict(memes[0].image, "tea")
        work = [call for call in world.driver._calls if not call.startswith("cuCtx")]
    assert sorted(work) == ["cuGraphLaunch"] * 3 + ["cuStreamSynchronize"] * 3
    assert world.driver._most_busy_streams == 2


def test_any_traffic_needs_few_graphs_and_no_new_memory(bundle, pairs, world):
    with Classifier(bundle) as classifier:
        world.driver._calls.clear()
        for batch_size in range(1, 12):
            scores(classifier, pairs[:24], batch_size=batch_size)
        assert not {"cuMemAlloc", "cuMemHostAlloc"} & set(world.driver._calls)
        assert len(world.driver._graphs) <= 4 + 4 * 3 + 4


def test_threads_share_one_classifier(bundle, pairs):
    with Classifier(bundle) as classifier, ThreadPoolExecutor(6) as pool:
        expected = scores(classifier, pairs)
        assert list(pool.map(lambda pair: classifier.predict(*pair).score, pairs)) == pytest.approx(expected, abs=1e-3)


def test_close_frees_everything_at_once(bundle, world):
    classifier = Classifier(bundle)
    assert world.driver._alive() > 10
    gc.disable()
    try:
        classifier.close()
        classifier.close()
        assert (world.driver._alive(), len(world.objects)) == (0, 0)
    finally:
        gc.enable()


def test_engines_are_cached_by_gpu_version_and_profile(bundle_copy, world, monkeypatch):
    def opened(**options):
        Classifier(bundle_copy, engine_options=EngineOptions(**options)).close()
        return built(world)

    files = sorted(bundle_copy.rglob("*"))
    assert (opened(), opened(), opened(workspace_megabytes=64)) == (GRAPHS, [], [])
    assert opened(max_batch=2) == GRAPHS
    world.driver._name = "Another"
    assert opened() == GRAPHS
    monkeypatch.setattr(tensorrt, "__version__", "11.4.0")
    load_library.cache_clear()
    assert opened() == GRAPHS
    assert sorted(bundle_copy.rglob("*")) == files  # so a read-only bundle works


def test_damaged_and_foreign_engines_are_rebuilt(bundle, world):
    image, text, _ = hcedge.build(bundle, precision="fp16")
    assert json.loads(image.path.read_bytes())["graph"].endswith("image.onnx")  # the raw plan
    built(world)
    image.path.write_bytes(image.path.read_bytes()[:-5])
    text.path.with_suffix(".json").write_text("{")
    Classifier(bundle).close()
    assert built(world) == ["image", "text"]
    world.generation += 1
    Classifier(bundle).close()
    assert built(world) == GRAPHS


def test_workers_that_start_together_build_once(bundle, world):
    load_library()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Classifier(bundle).close(), range(4)))
    assert built(world) == GRAPHS


@pytest.mark.parametrize("distort", [lambda x: x * np.nan, lambda x: x * 1.05, lambda x: x[::-1]])
def test_an_engine_that_misses_the_probes_is_refused(bundle, world, distort):
    (record,) = {engine.path.with_suffix(".json") for engine in hcedge.build(bundle, precision="fp16")[:1]}
    assert json.loads(record.read_text())["verified"]
    world.distort = distort
    with pytest.raises(DeviceError, match=r"nvidia-fp16 gives wrong answers on Stand-in.*image error"):
        Classifier(bundle)
    assert not json.loads(record.read_text())["verified"]


@pytest.mark.parametrize(
    ("step", "message", "expected"),
    [
        ("parse", "In node 7: unsupported", "cannot read .*image.onnx: In node 7: unsupported"),
        ("build", "Could not find any implementation", "cannot build .*: Could not find any implementation"),
        ("build", "Error Code 2: OutOfMemory", "OutOfMemory.*--max-batch.*--workspace"),
        ("load", "Cuda Runtime (out of memory)", "--max-batch"),
        ("run", "Cask convolution execution", "cannot run the image engine: Cask"),
    ],
)
def test_tensorrts_own_errors_are_reported_and_auto_does_not_hide_them(bundle, world, step, message, expected):
    world.errors[step] = message
    with pytest.raises(DeviceError, match=expected):
        Classifier(bundle)
    assert len(world.builds) <= 3


@pytest.mark.parametrize(
    "call", ["cuMemAlloc", "cuMemHostAlloc", "cuStreamCreate", "cuMemcpyDtoHAsync", "cuGraphLaunch"]
)
def test_a_failing_cuda_call_is_an_error_and_leaks_nothing(bundle, world, call):
    world.driver._failing[call] = CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(DeviceError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"):
        Classifier(bundle)
    world.driver._failing[call] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(DeviceError, match="lower --max-batch"):
        Classifier(bundle)


def test_an_engine_that_cannot_be_captured_still_runs_and_says_so(bundle, world, memes, reference_scores, caplog):
    world.errors["capture"] = "operation not permitted when stream is capturing"
    with Classifier(bundle) as classifier:
        assert classifier.predict(memes[0].image, memes[0].caption).score == pytest.approx(
            reference_scores[0], abs=0.01
        )
    assert "without a CUDA graph" in caplog.text


def test_a_forked_worker_is_told_what_to_do(bundle, memes, monkeypatch):
    with Classifier(bundle) as classifier, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(DeviceError, match="in each worker"):
            classifier.predict(memes[0].image, "tea")


def test_the_cli_builds_and_proves_parity_with_no_torch(cli, bundle, tiny, manifest, world):
    assert cli("build", bundle, "--max-batch", 4, "--workspace", 256).stdout.count(" verified") == 6
    assert {workspace for _, workspace in world.builds} == {256 << 20}
    built(world)
    command = ("parity", bundle, manifest.path, "--reference", tiny / "reference.jsonl", "--max-batch", 4, "--json")
    for precision in ("fp16", "int8"):
        report = json.loads(cli(*command, "--precision", precision).stdout)
        assert (report["variant"], report["passed"], built(world)) == (f"nvidia-{precision}", True, [])
    assert "ready: Stand-in (sm_87)" in cli("info").stdout
