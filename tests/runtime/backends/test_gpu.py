"""What TensorRT and the CUDA provider share, on strict stand-ins. `tests/gpu` asks the same of real hardware."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hcedge import Classifier, DeviceError, EngineOptions
from hcedge.backends import PaddedBatch
from hcedge.backends.batching import run_rows
from hcedge.backends.gpu.driver import Gpu
from hcedge.backends.survey import best_device
from tests.standins.driver import CUresult


def frames(classifier, count, seed):
    shape = classifier.backend.signatures["image"].inputs["pixels"].row_shape
    return {"pixels": np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)}


def start(classifier, graph, arrays):
    shapes = {name: array.shape for name, array in arrays.items()}
    return classifier.backend.submit(graph, PaddedBatch(classifier.backend.signatures[graph], arrays, shapes))


@pytest.mark.parametrize("max_batch", [1, 5, 16])
def test_scores_are_those_of_the_graphs(fp16_scores, device, bundle, pairs, max_batch):
    with Classifier(bundle, engine_options=EngineOptions(max_batch)) as classifier:
        assert (classifier.device, classifier.variant) == (f"{device}:0", "nvidia-fp16")
        assert [result.score for result in classifier.predict_many(pairs)] == fp16_scores


def test_every_shape_is_ready_before_the_first_request_from_any_thread(
    fp16_scores, device, bundle, pairs, world, request
):
    captures = request.getfixturevalue("provider").captures if device == "cuda" else []
    with Classifier(bundle) as classifier, ThreadPoolExecutor(6) as pool:
        world.driver._calls.clear()
        captures.clear()
        world.driver._capturing_globally = True  # As when a server loads another classifier under traffic.
        assert list(pool.map(lambda pair: classifier.predict(*pair).score, pairs)) == fp16_scores
        for count in range(1, 10):
            for length in (2, 25, 77):
                run_rows(
                    classifier.backend,
                    "text",
                    {"token_ids": np.ones((count, length), np.int32), "lengths": [2] * count},
                )
            run_rows(classifier.backend, "image", frames(classifier, count, 0))
        assert not {"cuMemAlloc", "cuMemHostAlloc", "cuStreamBeginCapture", *captures} & {
            *world.driver._calls,
            *captures,
        }


def test_the_next_batch_and_the_other_tower_are_queued_before_anyone_waits(with_tensorrt, bundle, world):
    with Classifier(bundle) as classifier:
        world.driver._calls.clear()
        text = {"token_ids": np.ones((4, 24), np.int32), "lengths": np.int32([5] * 4)}
        started = [start(classifier, "image", frames(classifier, 8, seed)) for seed in range(2)]
        started += [start(classifier, "text", text) for _ in range(2)]
        assert world.driver._calls.count("cuGraphLaunch") == len(world.driver._busy()) == 4
        assert not [call for call in world.driver._calls if "Synchronize" in call]
        assert len(started[1]()["features"]) == 8


def test_a_batch_starts_while_another_thread_waits_for_the_gpu(device, bundle, world, monkeypatch):
    waiting, computed, synchronise = threading.Event(), threading.Event(), world.driver.cuEventSynchronize

    def slowly(event):
        waiting.set()
        computed.wait()
        return synchronise(event)

    with Classifier(bundle) as classifier, ThreadPoolExecutor(2) as pool:
        batches = [frames(classifier, 2, seed) for seed in range(2)]
        expected = [run_rows(classifier.backend, "image", batch)["features"] for batch in batches]
        monkeypatch.setattr(world.driver, "cuEventSynchronize", slowly)
        try:
            first = pool.submit(start(classifier, "image", batches[0]))
            assert waiting.wait(20)
            second = pool.submit(start, classifier, "image", batches[1]).result(20)
        finally:
            computed.set()
        assert np.array_equal([first.result()["features"], second()["features"]], expected)


def test_any_number_of_started_batches_keep_their_own_results(device, bundle):
    with Classifier(bundle) as classifier:
        batches = [frames(classifier, count, count) for count in (8, 2, 4, 1, 8)]
        expected = [run_rows(classifier.backend, "image", batch)["features"] for batch in batches]
        started = [start(classifier, "image", batch) for batch in batches]
        for batch in batches:
            batch["pixels"].fill(0)
        assert np.array_equal(started[2]()["features"], expected[2])
    for wait, features in zip(started, expected, strict=True):  # Closing finishes what was started.
        assert np.array_equal(wait()["features"], features)


@pytest.mark.parametrize("batch", [1, 2, 4, 8])
def test_a_kernel_that_is_wrong_at_one_batch_size_is_refused(with_tensorrt, bundle, world, batch):
    world.distort = lambda name, result: result * (1.2 if (name, len(result)) == ("image", batch) else 1)
    with pytest.raises(DeviceError, match=r"wrong answers.*image error"):
        Classifier(bundle)


@pytest.mark.parametrize(
    ("integrated", "gigabytes", "expected"),
    [(1, 3.7, 8), (1, 8, 8), (1, 65.9, 64), (0, 4.1, 32), (0, 8.3, 64), (0, 15.6, 128), (0, 150, 128)],
)
def test_the_largest_batch_follows_the_memory(world, integrated, gigabytes, expected):
    world.driver._integrated, world.driver._total = integrated, gigabytes * 1e9
    assert Gpu(0).max_batch == expected


def test_a_crowded_gpu_gets_small_batches_unless_large_ones_were_asked_for(device, bundle, world, caplog):
    with Classifier(bundle):
        needed = sum(map(len, world.driver._device.values()))
    world.driver._become("Crowded", 90, gigabytes=80)
    world.driver._free_bytes = needed
    with Classifier(bundle) as classifier:
        assert classifier.backend.max_batch == 8
    assert "too little free memory for batches of 128" in caplog.text
    with pytest.raises(DeviceError, match="lower --max-batch"):
        Classifier(bundle, engine_options=EngineOptions(128))


@pytest.mark.parametrize("status", [CUresult.CUDA_ERROR_NO_DEVICE, CUresult.CUDA_ERROR_STUB_LIBRARY])
def test_an_absent_gpu_is_passed_over_only_by_auto(device, bundle, world, caplog, status):
    caplog.set_level(logging.INFO, "hcedge")
    with pytest.raises(DeviceError, match="no GPU 3"):
        Classifier(bundle, f"{device}:3")
    world.driver._failing["cuInit"] = status
    with pytest.raises(DeviceError, match=status.name):
        Classifier(bundle, device)
    assert Classifier(bundle).device == best_device()[0] == "cpu"
    assert f"Not {device}: no working NVIDIA driver" in caplog.text


@pytest.mark.parametrize("status", ["UNKNOWN", "OUT_OF_MEMORY", "SYSTEM_DRIVER_MISMATCH"])
def test_a_driver_that_fails_is_an_error_and_not_the_cpu(device, bundle, world, status):
    world.driver._failing["cuInit"] = CUresult[f"CUDA_ERROR_{status}"]
    for choose in (lambda: Classifier(bundle), best_device):
        with pytest.raises(DeviceError, match=f"cuInit failed with CUDA_ERROR_{status}.*--device cpu"):
            choose()


@pytest.mark.parametrize("call", ["cuMemHostAlloc", "cuEventCreate", "cuMemcpyDtoHAsync", "cuEventRecord"])
def test_a_failing_cuda_call_is_an_error_and_leaks_nothing(device, bundle, world, call):
    world.driver._failing[call] = CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(DeviceError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"):
        Classifier(bundle)


def test_a_failed_run_leaves_the_next_one_right(device, bundle, world):
    with Classifier(bundle) as classifier:
        expected = run_rows(classifier.backend, "image", frames(classifier, 2, 0))["features"]
        world.driver._failing["cuMemcpyDtoHAsync"] = CUresult.CUDA_ERROR_UNKNOWN
        with pytest.raises(DeviceError, match="CUDA_ERROR_UNKNOWN"):
            run_rows(classifier.backend, "image", frames(classifier, 2, 1))
        world.driver._failing.clear()
        for _ in range(2):
            features = run_rows(classifier.backend, "image", frames(classifier, 2, 0))["features"]
            assert np.array_equal(features, expected)


def test_close_frees_everything_at_once(device, bundle, world):
    classifier = Classifier(bundle)
    backend, rows = classifier.backend, frames(classifier, 1, 0)
    assert world.driver._alive() > 10
    gc.disable()
    try:
        classifier.close()
        backend.close()
        assert (world.driver._alive(), len(world.objects)) == (0, 0)
    finally:
        gc.enable()
    with pytest.raises(ValueError, match="closed"):
        run_rows(backend, "image", rows)


def test_overwriting_the_bundle_changes_nothing(fp16_scores, device, bundle_copy, pairs):
    with Classifier(bundle_copy) as classifier:
        for path in bundle_copy.rglob("*.data"):
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert [result.score for result in classifier.predict_many(pairs)] == fp16_scores


def test_a_forked_worker_is_told_what_to_do(device, bundle, monkeypatch):
    with Classifier(bundle) as classifier, monkeypatch.context() as patch:
        patch.setattr(classifier.backend._opened, "_value", None)  # As a fork leaves it.
        with pytest.raises(DeviceError, match="in each worker"):
            run_rows(classifier.backend, "image", frames(classifier, 1, 0))
