"""The queue's stages, on the CPU's own path and on a GPU's. The GPU here is the CPU with a largest batch."""

import gc
import importlib
import io
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import Image

from hcedge import Classifier, DeviceError, InferenceError
from hcedge.backends import Backend
from hcedge.inference.predictor import Predictor
from hcedge.inference.towers import encode_windows
from hcedge.inputs.preprocessing import Preprocessor

LARGEST_BATCH = 16


@pytest.fixture
def always_in_decoders(monkeypatch):
    monkeypatch.setattr("hcedge.inference.stages._FEW_MEMES", 0)


class Device(Backend):
    """Records each run's size, and stands still while `go` is clear."""

    hardware, workers = "a test device", 2

    def __init__(self, inner, max_batch):
        self.inner, self.signatures, self.max_batch = inner, inner.signatures, max_batch
        self.runs, self.closed, self.failure = [], False, None
        self.go, self.entered = threading.Event(), threading.Event()
        self.go.set()

    def submit(self, name, batch):
        self.entered.set()
        assert self.go.wait(60)
        assert not self.closed
        if self.failure:
            raise self.failure
        self.runs.append((name, next(iter(batch.shapes.values()))[0]))
        return self.inner.submit(name, batch)

    def close(self):
        self.closed = True


def on_device(classifier, max_batch=LARGEST_BATCH, kind=Preprocessor):
    device = Device(classifier.backend, max_batch)
    preprocessor = kind(**vars(replace(classifier.preprocessor, backend=device)))
    return Predictor("test", preprocessor, device, classifier.outputs)


@pytest.fixture(scope="module")
def shared_gpu(fp32):
    with on_device(fp32) as predictor:
        yield predictor


@pytest.fixture
def gpu(shared_gpu):
    shared_gpu.backend.runs.clear()
    shared_gpu.backend.entered.clear()
    yield shared_gpu
    shared_gpu.backend.failure = None
    shared_gpu.backend.go.set()


@pytest.fixture(params=["cpu", "gpu"])
def predictor(request, fp32):
    return request.getfixturevalue("gpu") if request.param == "gpu" else on_device(fp32, None)


@pytest.fixture(scope="module")
def pairs(memes):
    return [(meme.image.read_bytes(), meme.caption) for meme in memes]


def decoders():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return {child for child in alive if "inference.decoders" in " ".join(child.cmdline())}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_every_kind_of_meme_comes_back_in_order(predictor, fp32, memes, pairs):
    frames = [Image.open(meme.image).convert("RGB").resize((40, 40)) for meme in memes[:3]]
    frames[0].save(animation := io.BytesIO(), "PNG", save_all=True, append_images=frames[1:])
    frames[1].save(two_frames := io.BytesIO(), "PNG", save_all=True, append_images=frames[2:])
    odd = [
        (animation.getvalue(), "tea and cake " * 40),
        (two_frames.getvalue(), "tea"),
        (b"junk", "tea"),
        (memes[0].image, "tea"),
        (memes[0].image.with_name("absent"), "tea"),
        (frames[1], "tea"),
        (np.asarray(frames[2]), "tea"),
        (bytearray(pairs[3][0]), np.str_("tea")),
    ]
    mixed = odd + pairs
    expected = [fp32.submit(*pair).result().prediction for pair in mixed]
    rounds = 2 + predictor.capacity // len(mixed)
    for found, alone in zip(predictor.predict_many(mixed * rounds), expected * rounds, strict=True):
        assert found.error == alone.error
        assert found.error or (found.score, found.views) == (pytest.approx(alone.score, abs=1e-4), alone.views)


def test_a_slow_device_gets_its_largest_batch_and_reading_ahead_is_bounded(gpu, pairs):
    taken = itertools.count()
    results = gpu.predict_many(pair for pair, _ in zip(itertools.cycle(pairs), taken, strict=False))
    gpu.backend.go.clear()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, results)
        eventually(lambda: len(gpu._stages.get()._image.waiting) >= gpu.capacity - 2 * LARGEST_BATCH)
        assert next(taken) <= gpu.capacity + 8
        gpu.backend.go.set()
        first.result()
    list(itertools.islice(results, 5 * LARGEST_BATCH))
    results.close()
    first_runs = [rows for name, rows in gpu.backend.runs if name == "image"][:6]
    assert first_runs.count(LARGEST_BATCH) >= 4  # The other two had started before the device stood still.


def test_memes_that_need_ocr_are_shared_out_in_order(fp32, pairs, reference_scores):
    class Knowing(Preprocessor):
        def prepare(self, image, caption, further, **hooks):
            return super().prepare(image, captions.pop(image) if caption is None else caption, **hooks)

    captions = {image + bytes(row): caption for row, (image, caption) in enumerate(pairs[:7])}
    predictor = on_device(fp32, None, Knowing)
    results = predictor.predict_many([(image, None) for image in captions])
    assert [result.score for result in results] == pytest.approx(reference_scores[:7], abs=1e-4)


@pytest.mark.parametrize("count", [0, 3, 8, 21])
def test_an_iterator_that_raises_keeps_the_results_before_it(predictor, pairs, reference_scores, count):
    def source():
        yield from pairs[:count]
        raise OSError("the disk went away")

    found = []
    with pytest.raises(OSError, match="went away"):
        for result in predictor.predict_many(source()):
            found.append(result.score)
    assert found == pytest.approx(reference_scores[:count], abs=1e-4)


def test_one_callers_wrong_argument_is_that_callers_alone(predictor, pairs, reference_scores):
    futures = [predictor.submit(*pair) for pair in [*pairs[:10], (7, "tea"), (pairs[0][0], 7), (b"junk", "tea")]]
    assert [f.result().prediction.score for f in futures[:10]] == pytest.approx(reference_scores[:10], abs=1e-4)
    assert [type(future.exception()) for future in futures[10:12]] == [TypeError] * 2
    assert "not a readable image" in futures[12].result().prediction.error


def test_the_loop_outlives_a_failure_of_the_device(predictor, pairs, reference_scores):
    predictor.backend.failure = DeviceError("it fell off the bus")
    futures = [predictor.submit(*pair) for pair in pairs[:5]]
    assert [type(future.exception()) for future in futures] == [DeviceError] * 5
    predictor.backend.failure = None
    assert predictor.submit(*pairs[0]).result().prediction.score == pytest.approx(reference_scores[0], abs=1e-4)


def test_a_job_that_is_cancelled_while_it_waits_frees_its_image_and_never_runs(fp32, pairs):
    predictor = on_device(fp32, None)
    predictor.backend.workers = 1
    predictor.backend.go.clear()
    running = predictor.submit(*pairs[0])
    assert predictor.backend.entered.wait(60)
    image = np.zeros((9, 9, 3), np.uint8)
    cancelled, last, image = predictor.submit(image, "tea"), predictor.submit(*pairs[2]), weakref.ref(image)
    assert (running.cancel(), cancelled.cancel(), image()) == (False, True, None)
    predictor.backend.go.set()
    last.result()
    assert sum(rows for name, rows in predictor.backend.runs if name == "image") == 2


@pytest.mark.parametrize("max_batch", [None, LARGEST_BATCH])
def test_closing_lets_a_running_call_finish_and_refuses_the_rest(fp32, pairs, reference_scores, max_batch):
    before, predictor = decoders(), on_device(fp32, max_batch)
    device = predictor.backend
    device.go.clear()
    futures = [predictor.submit(*pair) for pair in pairs * 2]
    assert device.entered.wait(60)
    predictor.close()
    assert not device.closed
    device.go.set()
    assert not wait(futures, 60).not_done
    finished = [row for row, future in enumerate(futures) if not future.exception()]
    assert 0 < len(finished) < len(futures)
    for row, future in enumerate(futures):
        if row in finished:
            assert future.result().prediction.score == pytest.approx((reference_scores * 2)[row], abs=1e-4)
        else:
            assert repr(future.exception()) == repr(ValueError("this classifier is closed"))
    eventually(lambda: device.closed and decoders() <= before)
    for call in (predictor.predict, predictor.submit):
        with pytest.raises(ValueError, match="closed"):
            call(*pairs[0])


def test_closing_among_many_threads_gives_results_or_says_closed(bundle, pairs):
    classifier, calls = Classifier(bundle, "cpu", threads=2), itertools.count()

    def call(pair):
        if next(calls) == len(pairs):
            classifier.close()
        try:
            return classifier.predict(*pair).error
        except ValueError as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(call, pairs * 3)) == {None, "this classifier is closed"}


PREPROCESSORS = '''
import os, signal
from dataclasses import replace
from hcedge.inference.towers import encode_windows
from hcedge.inputs.preprocessing import Preprocessor

class Reading(Preprocessor):
    """As OCR does, this gets a missing caption from a graph on the backend."""

    def prepare(self, image, caption, further, **hooks):
        features = encode_windows(self.backend, self.windows("tea"))
        return replace(super().prepare(image, "tea", **hooks), ocr_text=f"{os.getpid()} {features.sum()}")

class Fragile(Preprocessor):
    def prepare(self, image, caption, further, **hooks):
        if caption == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().prepare(image, caption, **hooks)
'''


@pytest.fixture
def preprocessors(tmp_path, monkeypatch):
    """A module that the decoders can import too."""
    (tmp_path / "preprocessors.py").write_text(PREPROCESSORS)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("preprocessors")


def test_a_decoder_runs_ocr_graphs_on_the_main_backend(fp32, pairs, preprocessors):
    expected = encode_windows(fp32.backend, fp32.preprocessor.windows("tea")).sum()
    with on_device(fp32, kind=preprocessors.Reading) as predictor:
        predictor.backend.workers = 1
        found = [result.text.split() for result in predictor.predict_many((image, None) for image, _ in pairs)]
        assert {int(process) for process, _ in found} - {os.getpid()}
        assert [float(total) for _, total in found] == pytest.approx([expected] * len(pairs), abs=1e-3)
        predictor.backend.failure = InferenceError("the detector failed")
        failed = predictor.predict_many((image, None) for image, _ in pairs)
        assert {result.error for result in failed} == {"the detector failed"}


def test_a_decoders_death_is_the_error_of_one_row(fp32, pairs, reference_scores, preprocessors, always_in_decoders):
    before = decoders()
    with on_device(fp32, kind=preprocessors.Fragile) as predictor:
        results = list(predictor.predict_many([*pairs[:5], (pairs[0][0], "fatal"), *pairs[5:]]))
        assert isinstance(results.pop(5).cause, InferenceError)
        assert [result.score for result in results] == pytest.approx(reference_scores, abs=1e-4)
        for decoder in decoders() - before:
            os.kill(decoder.pid, signal.SIGKILL)
        assert predictor.submit(*pairs[0]).result().prediction.score == pytest.approx(reference_scores[0], abs=1e-4)


def test_further_captions_are_scored_beside_the_caption(fp32, pairs):
    image, texts = pairs[0][0], ["a red one", "a blue one", "a green one"]
    scores = [fp32.predict(image, text).score for text in texts]
    result = fp32.predict(image, texts[0], texts[1:])
    assert (result.score, result.window) == (pytest.approx(max(scores), abs=1e-5), np.argmax(scores))
    with pytest.raises(TypeError, match="not one str"):
        fp32.predict(image, "tea", "a title")


def test_as_many_memes_as_cores_are_not_gathered_on_one_core(fp32, pairs):
    together = threading.Barrier(Device.workers)

    class InStep(Preprocessor):
        def prepare(self, *upload, **callbacks):
            together.wait(60)
            prepared = super().prepare(*upload, **callbacks)
            together.wait(60)
            return prepared

    predictor = on_device(fp32, None, InStep)
    wait([predictor.submit(*pair) for pair in pairs[: Device.workers]])
    assert sorted(run for run in predictor.backend.runs if run[0] == "text") == [("text", 1)] * Device.workers


def test_a_slow_upload_holds_back_no_other(fp32, pairs):
    class Slow(Preprocessor):
        def prepare(self, image, caption, further, **hooks):
            assert caption != "slow" or released.wait(60)
            return super().prepare(image, caption, **hooks)

    released, predictor = threading.Event(), on_device(fp32, None, Slow)
    slow, *others = (predictor.submit(*pair) for pair in [(pairs[0][0], "slow"), *pairs[:11]])
    assert not wait(others, 30).not_done
    released.set()
    assert slow.result().prediction.views == 1


def test_a_dropped_classifier_finishes_its_jobs_and_is_then_freed_without_a_collection(bundle, pairs):
    gc.disable()
    try:
        classifier = Classifier(bundle, "cpu", threads=1)
        future, stages = classifier.submit(*pairs[0]), weakref.ref(classifier._stages.get())
        del classifier
        assert future.result().prediction.views == 1
        eventually(lambda: stages() is None)
    finally:
        gc.enable()


def test_a_thread_that_outlives_the_main_one_can_still_score(bundle, memes):
    program = (
        "import sys, threading, hcedge; classifier = hcedge.Classifier(sys.argv[1], 'cpu', threads=2); "
        "score = lambda: (threading.main_thread().join(), print(classifier.predict(sys.argv[2], 'tea').views)); "
        "threading.Thread(target=score).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", program, bundle, memes[0].image], timeout=60) == b"1\n"


def test_a_decoder_that_cannot_start_ends_the_job(fp32, pairs, monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with on_device(fp32) as predictor, pytest.raises(DeviceError, match="could not start"):
        list(predictor.predict_many(pairs))


UNGUARDED = """
import itertools, sys, psutil
from hcedge import Classifier
print("once")
classifier = Classifier(sys.argv[1], "cpu", "fp32", threads=1)
classifier.backend.max_batch = 8
results = classifier.predict_many(itertools.repeat((sys.argv[2], "tea")))
print(len({round(result.score, 4) for result in itertools.islice(results, 40)}))
print(*[child.pid for child in psutil.Process().children()])
"""


def test_a_script_with_no_main_guard_works_and_leaves_no_process(bundle, memes, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, script, bundle, memes[0].image], capture_output=True, text=True, timeout=60)
    once, distinct, decoder = done.stdout.split()
    assert (done.returncode, done.stderr, once, distinct) == (0, "", "once", "1")
    assert not psutil.pid_exists(int(decoder))


@pytest.mark.parametrize("max_batch", [None, LARGEST_BATCH])
def test_a_lone_call_runs_the_text_tower_while_it_decodes(fp32, pairs, reference_scores, max_batch):
    class Waiting(Preprocessor):
        def _decode(self, *arguments, **options):
            assert self.backend.entered.wait(10)
            return super()._decode(*arguments, **options)

    predictor = on_device(fp32, max_batch, Waiting)
    assert predictor.predict(*pairs[0]).score == pytest.approx(reference_scores[0], abs=1e-4)
    assert sorted(predictor.backend.runs) == [("head", 1), ("image", 1), ("text", 1)]


@pytest.mark.parametrize("frames", [1, 3])
def test_a_lone_call_runs_the_image_tower_while_it_reads(fp32, memes, frames):
    class Waiting(Preprocessor):
        def _read(self, frames):
            list(frames)
            assert self.backend.entered.wait(10)
            return "tea"

    first, *rest = (Image.open(meme.image).convert("RGB").resize((40, 40)) for meme in memes[: 2 * frames : 2])
    first.save(file := io.BytesIO(), "PNG", save_all=True, append_images=rest)
    (found,), (expected,) = (
        [predictor.submit(file.getvalue(), caption).result()]
        for predictor, caption in ((on_device(fp32, kind=Waiting), None), (fp32, "tea"))
    )
    assert len(found.features.image) >= frames
    assert found.features.image == pytest.approx(expected.features.image, abs=1e-4)
