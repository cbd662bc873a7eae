"""Parity and latency on a real GPU: `make test-gpu`.

By default it exports the tiny model, with OCR if that is installed, which needs no network. To check your own bundle,
with no torch, set HCEDGE_BUNDLE, HCEDGE_MEMES and HCEDGE_REFERENCE (saved by `hcedge predict MODEL MEMES -o FILE`).
"""

import logging
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hcedge import Classifier, Manifest, write_results
from hcedge.backends.batching import run_rows
from hcedge.backends.survey import survey
from hcedge.bundle.index import Bundle
from hcedge.evaluation.parity import compare
from tests.lettering import lettered

pytestmark = pytest.mark.gpu

CAPTION = "fresh tea and cake"


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    if "HCEDGE_BUNDLE" in os.environ:
        return [Path(os.environ[f"HCEDGE_{name}"]) for name in ("BUNDLE", "MEMES", "REFERENCE")]
    if not (state := dict(survey())["train, export"]).ready:
        pytest.fail(f"set HCEDGE_BUNDLE, HCEDGE_MEMES and HCEDGE_REFERENCE, or export here ({state.detail})")
    from hcedge_export import export, load_model, train
    from hcedge_export.drawing import write_samples
    from tests.tiny import write_clip

    folder = tmp_path_factory.mktemp("gpu")
    training, test = write_samples(folder, "train", 400), write_samples(folder, "test", 120)
    for path in (folder / "img").iterdir():  # OCR gets FP16 graphs only if the gate's memes have text to judge them by.
        with Image.open(path) as image:
            image.paste(lettered(((4, 4), CAPTION), size=(400, 48)).resize((image.width, image.width * 48 // 400)))
            image.save(path)
    train(training, folder / "model", backbone=str(write_clip(folder / "clip")), dim=32)
    export(folder / "model", folder / "bundle", data=training, check=test, targets=["nvidia"])
    write_results(load_model(folder / "model").reference(device="cpu"), test, folder / "reference.jsonl")
    return folder / "bundle", test, folder / "reference.jsonl"


@pytest.fixture(scope="module", params=["tensorrt-fp16", "tensorrt-int8", "cuda-fp16"])
def classifier(request):
    device, precision = request.param.split("-")
    if not (state := dict(survey())[device]).ready:
        pytest.skip(f"{device}: {state}")
    bundle = request.getfixturevalue("subject")[0]
    if f"nvidia-{precision}" not in [variant.name for variant in Bundle.read(bundle).variants]:
        pytest.skip(f"the bundle has no nvidia-{precision}")
    with Classifier(bundle, device, precision) as opened:
        yield opened


def test_the_gate_passes(classifier, request, record_property):
    _, memes, reference = request.getfixturevalue("subject")
    report = compare(classifier, memes, reference).report
    record_property("model", classifier.bundle.model.backbone)
    record_property("mean difference", f"{report.parity.measures['mean_difference'].value:.2g}")
    assert report.passed, f"the gate is {report.parity.status}: {', '.join(report.parity.misses)}"


def test_ocr_reads_a_caption(classifier, record_property):
    if classifier.bundle.ocr is None:
        pytest.skip("the bundle has no OCR graphs")
    images = [lettered(((20, 20), CAPTION), size=size) for size in ((400, 120), (480, 480), (640, 300))]
    start = time.perf_counter()
    captions = [classifier.predict(image).text for image in images]
    record_property("mean", f"{1000 * (time.perf_counter() - start) / len(images):.1f} ms")
    assert captions == [CAPTION] * len(images)


def test_batches_that_overlap_keep_their_own_results(classifier):
    backend, random = classifier.backend, np.random.default_rng(0)
    shape = backend.signatures["image"].inputs["pixels"].row_shape
    counts = (backend.max_batch, 1, backend.max_batch, 3, 2)
    batches = [{"pixels": random.integers(0, 256, (count, *shape), np.uint8)} for count in counts]
    one_at_a_time = [run_rows(backend, "image", batch)["features"] for batch in batches]
    with ThreadPoolExecutor(len(batches)) as pool:
        together = list(pool.map(lambda batch: run_rows(backend, "image", batch)["features"], batches))
    for found, expected in zip(together, one_at_a_time, strict=True):
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_fastest_form_runs(classifier, request, caplog, record_property):
    """A start warns of whatever it gave up: fused operators, CUDA graphs or large batches."""
    start = time.perf_counter()
    with Classifier(request.getfixturevalue("subject")[0], classifier.device, classifier.precision) as second:
        record_property("start", f"{time.perf_counter() - start:.1f} s")
        record_property("largest batch", second.backend.max_batch)
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert not warnings, " ".join(warnings)


def test_single_threaded_and_batched_calls_agree(classifier, request, record_property):
    pairs = list(Manifest(request.getfixturevalue("subject")[1]).pairs())[:200]

    def timed(pair):
        start = time.perf_counter()
        return classifier.predict(*pair).score, time.perf_counter() - start

    for _ in range(2):  # The first round starts the decoders.
        alone, seconds = zip(*map(timed, pairs), strict=True)
        start = time.perf_counter()
        batched = [result.score for result in classifier.predict_many(pairs)]
        rate = len(pairs) / (time.perf_counter() - start)
    p50, p95 = (1000 * statistics.quantiles(seconds, n=20)[index] for index in (9, 18))
    for name, figure in {"p50": f"{p50:.1f} ms", "p95": f"{p95:.1f} ms", "bulk": f"{rate:.0f} memes/s"}.items():
        record_property(name, figure)
    with ThreadPoolExecutor(8) as pool:
        threaded = [score for score, _ in pool.map(timed, pairs)]
    for others in (batched, threaded):
        difference = statistics.mean(abs(a - b) for a, b in zip(alone, others, strict=True))
        assert difference <= classifier.tolerances.mean_difference
