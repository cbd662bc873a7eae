import itertools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import hcedge
from hcedge import Classifier, DeviceError, InputError, Limits

LONG_CAPTION = "tea and cake " * 30 + "what a lovely blue shape"


def scores(classifier, pairs, **options):
    return [result.score for result in classifier.predict_many(pairs, **options)]


def test_the_public_names_are_pinned():
    assert [name for name in hcedge.__all__ if getattr(hcedge, name)] == [
        "AsyncClassifier",
        "BundleError",
        "Classifier",
        "Columns",
        "DeviceError",
        "DriftMonitor",
        "EngineOptions",
        "HcedgeError",
        "InferenceError",
        "InputError",
        "KnownError",
        "Limits",
        "Manifest",
        "ManifestError",
        "Match",
        "MissingExtraError",
        "OverloadedError",
        "Prediction",
        "UnreadTextError",
        "build",
        "evaluate",
        "export_known",
        "forget",
        "import_known",
        "move_known",
        "remember",
        "review",
        "why",
        "write_results",
    ]


def test_fp32_gives_the_reference_scores(fp32, manifest, reference_scores):
    assert np.std(reference_scores) > 0.1
    assert scores(fp32, manifest.pairs()) == pytest.approx(reference_scores, abs=1e-4)


def test_the_cpu_runs_int8_by_default(bundle, manifest, reference_scores):
    classifier = Classifier(bundle, "cpu")
    assert classifier.variant == "cpu-int8"
    assert 0 < np.abs(np.subtract(scores(classifier, manifest.pairs()), reference_scores)).mean() < 0.015


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_score_ignores_its_batch_its_neighbours_and_the_threads(bundle, memes, precision):
    captions = ["", "!", "red !!!", LONG_CAPTION, "a green one", "blue " * 40]
    pairs = list(zip((meme.image for meme in memes[::2]), captions * 3, strict=False))
    single = Classifier(bundle, "cpu", precision, threads=1)
    alone = [single.predict(*pair).score for pair in pairs]
    classifier = Classifier(bundle, "cpu", precision, threads=3)
    assert scores(classifier, pairs) == pytest.approx(alone, abs=1e-4)
    bulk = Classifier(bundle, "cpu", precision, threads=3, bulk=True)
    assert (bulk.backend.single_threaded(), scores(bulk, pairs)) == (bulk.backend, pytest.approx(alone, abs=1e-4))
    assert scores(classifier, pairs[::-1], batch_size=5) == pytest.approx(alone[::-1], abs=1e-4)


def test_a_bad_meme_is_its_own_error_and_never_benign(fp32, memes):
    good = (memes[0].image, memes[0].caption)
    first, bad, last = fp32.predict_many([good, (b"junk", "tea"), good])
    assert first.score == last.score == pytest.approx(fp32.predict(*good).score, abs=1e-6)
    assert "not a readable image" in bad.error
    assert bad.to_dict() == {"error": bad.error, "code": "bad_image"}
    for attribute in ("score", "label", "scores", "labels"):
        with pytest.raises(InputError, match="not scored"):
            getattr(bad, attribute)
    with pytest.raises(InputError, match="not a readable image"):
        fp32.predict(b"junk", "tea")


def test_a_wrong_argument_is_a_type_error(fp32, memes):
    for pair in [(7, "tea"), (memes[0].image, b"tea")]:
        with pytest.raises(TypeError):
            list(fp32.predict_many([pair]))


def test_predict_many_is_lazy(fp32, memes):
    endless = itertools.repeat((memes[0].image, "tea"))
    assert len(list(itertools.islice(fp32.predict_many(endless), 3))) == 3
    assert list(fp32.predict_many([])) == []


def test_the_score_is_the_highest_over_frames_and_windows(fp32, bundle, memes, tmp_path):
    frames = [Image.open(meme.image).resize((40, 40)) for meme in memes[:8:2]]
    frames[0].save(path := tmp_path / "animated.png", save_all=True, append_images=frames[1:])
    alone = [fp32.predict(frame, LONG_CAPTION) for frame in frames]
    best = max(alone, key=lambda result: result.score)
    result = fp32.predict(path, LONG_CAPTION)
    assert (result.views, result.frame, result.window) == (8, alone.index(best), best.window)
    assert result.score == pytest.approx(best.score, abs=1e-5)
    assert result.scores == {"hateful": result.score}
    with pytest.raises(InputError, match="8 views is past the limit of 7"):
        Classifier(bundle, limits=Limits(views=7)).predict(path, LONG_CAPTION)


def test_threads_share_one_classifier(fp32, memes, reference_scores):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda meme: fp32.predict(meme.image, meme.caption).score, memes))
    assert results == pytest.approx(reference_scores, abs=1e-4)


def test_a_closed_classifier_says_so(bundle, memes):
    with Classifier(bundle) as classifier:
        pass
    with pytest.raises(ValueError, match="closed"):
        classifier.predict(memes[0].image, "tea")


def test_unknown_choices_are_refused(bundle):
    with pytest.raises(DeviceError, match="'tpu'"):
        Classifier(bundle, device="tpu")
    with pytest.raises(DeviceError, match="no cpu fp16 variant"):
        Classifier(bundle, device="cpu", precision="fp16", target="cpu")


def test_the_runtime_loads_nothing_of_the_export_stack(bundle, memes):
    program = (
        "import sys, hcedge, hcedge.cli.reports, hcedge.results.writing; "
        f"hcedge.Classifier({str(bundle)!r}).predict({str(memes[0].image)!r}, 'tea'); "
        "print([name for name in ('torch', 'onnx', 'open_clip', 'hcedge_export') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


FORKING = """
import os, sys, gc
from hcedge import Classifier
used, unused = (Classifier(sys.argv[1], "cpu", threads=4) for _ in range(2))
before = used.predict(sys.argv[2], "tea").score
def same():
    return {result.score for result in used.predict_many([(sys.argv[2], "tea")] * 40, batch_size=1)} == {before}
used.backend.single_threaded()
if os.fork() == 0:
    print(same(), flush=True)
    used.close(); gc.collect()
    sys.exit(0)
print(os.wait()[1], same())
"""


def test_a_forked_worker_works_and_exits(bundle, memes):
    command = [sys.executable, "-c", FORKING, bundle, memes[0].image]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["True", "0", "True"]


def test_every_ordinary_file_scores(fp32, data):
    files = sorted(path for path in (data / "formats").rglob("*") if path.is_file())
    results = dict(zip(files, fp32.predict_many((path, "tea") for path in files), strict=True))
    assert len(files) >= 40
    assert {path.name: result.error for path, result in results.items() if result.error} == {}
    upright = [fp32.preprocessor.prepare(path, "").pixels.astype(int) for path in files if path.parent.name == "exif"]
    assert all(np.abs(pixels - upright[0]).mean() < 2 for pixels in upright)


def test_a_source_may_reuse_its_buffer_or_its_file(bundle, memes, reference_scores, tmp_path):
    def refill_file():
        for meme in memes:
            yield shutil.copy(meme.image, tmp_path / "next"), meme.caption

    def refill_buffer():
        buffer = bytearray()
        for meme in memes:
            buffer[:] = meme.image.read_bytes()
            yield buffer, meme.caption

    classifier = Classifier(bundle, "cpu", "fp32", threads=3)
    for pairs in (refill_file(), refill_buffer()):
        assert scores(classifier, pairs, batch_size=2) == pytest.approx(reference_scores, abs=1e-4)


def test_only_int8_decodes_a_large_jpeg_at_a_reduced_size(fp32, bundle, memes, tmp_path):
    int8, exif = Classifier(bundle, "cpu", "int8"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    whole_frames = msgspec.structs.replace(fp32.preprocessor.settings, find_views=False)
    exact, reducing = (replace(c.preprocessor, settings=whole_frames, fast_resize=False) for c in (fp32, int8))
    for size, reduced in (((900, 600), True), ((900, 120), False)):
        Image.open(memes[0].image).convert("RGB").resize(size).save(path := tmp_path / "a.jpg", exif=exif)
        whole = np.asarray(ImageOps.exif_transpose(Image.open(path)).resize((32, 32)), int)
        assert np.array_equal(exact.prepare(path, "").pixels[0], whole)
        difference = np.abs(reducing.prepare(path, "").pixels[0] - whole).mean()
        assert (difference > 0, difference < 1) == (reduced, True)
        int8.predict(opened := Image.open(path), "tea")
        assert opened.size == size
