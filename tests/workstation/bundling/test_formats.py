"""What a released version wrote must open in every later one. The released code itself writes the files here."""

import json

import numpy as np
import pytest

from hcedge import Classifier, Manifest
from hcedge.backends.probes import probe_errors
from hcedge.bundle.index import FORMAT_VERSION, Bundle
from hcedge_export import check_parity, export, load_model
from tests.lettering import lettered

VARIANTS = ["cpu-fp32", "cpu-int8", "nvidia-fp16", "nvidia-int8"]
SCORE = """
import json, sys, pathlib, pillow_heif
sys.modules["pi_heif"] = pillow_heif
import hcedge
folder = pathlib.Path("written")
for name in sys.argv[1:]:
    target, precision = name.split("-")
    classifier = hcedge.Classifier(folder / "bundle", "cpu", precision, target=target)
    results = [classifier.predict(*pair) for pair in hcedge.Manifest(folder / "data/test.jsonl").pairs()]
    (folder / f"{name}.json").write_text(json.dumps([result.score for result in results]))
"""
EXPORT_AND_READ = """
import json, sys, hcedge, hcedge_export
hcedge_export.export("written/model", "with-ocr", targets=["cpu"], precisions=["fp32"], ocr=True)
result = hcedge.Classifier("with-ocr").predict(sys.argv[1])
print(json.dumps([result.text, result.score]))
"""


@pytest.fixture(scope="module", params=[1, 2], ids="format {}".format)
def released(request):
    """A model folder, a bundle and their scores, all written by the commit that released the format."""
    release = request.getfixturevalue(f"release_{request.param}")
    release.run(SCORE, *VARIANTS)
    for index in ("bundle/bundle.json", "model/model.json"):
        assert json.loads((release.written / index).read_text())["format_version"] == request.param
    return release.written


def scores(predictor, released):
    """Score one meme at a time, because FP16 rounds differently in batches of other sizes."""
    return [predictor.predict(*pair).score for pair in Manifest(released / "data" / "test.jsonl").pairs()]


def open_variant(bundle, name):
    target, precision = name.split("-")
    return Classifier(bundle, "cpu", precision, target=target)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_of_a_released_bundle_gives_its_releases_scores(released, name):
    expected = json.loads((released / f"{name}.json").read_text())
    assert scores(open_variant(released / "bundle", name), released) == pytest.approx(expected, abs=1e-6)


def test_a_released_bundle_keeps_its_figures_and_passes_its_own_probes(released):
    written = json.loads((released / "bundle" / "bundle.json").read_text())["variants"]
    for variant, original in zip(Bundle.read(released / "bundle").variants, written, strict=True):
        assert (
            variant.parity.measures["mean_difference"].value
            == original["parity"]["measures"]["mean_difference"]["value"]
        )
        limits = {name: graph.probe_limit for name, graph in variant.graphs.items()}
        stated = original.get("probe_limits") or {
            name: each["probe_limit"] for name, each in original["graphs"].items()
        }
        assert list(limits.values()) == list(stated.values())
        backend, arrays = (
            open_variant(released / "bundle", variant.name).backend,
            dict(np.load(released / "bundle" / "probes.npz")),
        )
        errors = probe_errors(backend, arrays, {name: graph.probes for name, graph in variant.graphs.items()})
        assert all(0 < errors[name] <= limit for name, limit in limits.items())


def test_a_released_model_folder_gives_its_releases_scores(released):
    expected = [json.loads(line)["score"] for line in (released / "reference.jsonl").read_text().splitlines()]
    assert scores(load_model(released / "model").reference(), released) == pytest.approx(expected, abs=1e-5)


def test_scores_that_the_release_saved_still_serve_parity(released):
    assert check_parity(released / "bundle", released / "data" / "test.jsonl", released / "reference.jsonl").passed


def test_reuse_takes_the_towers_of_a_released_bundle(released, tmp_path):
    check = released / "data" / "test.jsonl"
    result = export(released / "model", tmp_path / "new", reuse=released / "bundle", check=check, targets=["cpu"])
    assert (result.problems, Bundle.read(result.bundle).format_version) == ([], FORMAT_VERSION)
    weights = "cpu-int8/image.onnx.data"
    assert (result.bundle / weights).read_bytes() == (released / "bundle" / weights).read_bytes()


@pytest.mark.with_ocr
def test_a_released_bundles_own_ocr_reads_what_it_read_then(release_2, tmp_path):
    lettered(((20, 20), "when the tea is ready"), ((20, 320), "and the cake is gone")).save(path := tmp_path / "a.png")
    text, score = json.loads(release_2.run(EXPORT_AND_READ, path))
    result = Classifier(release_2.source / "with-ocr", "cpu").predict(path)
    assert text.split()[:3] == ["when", "the", "tea"]
    assert (result.text, result.score) == (text, pytest.approx(score, abs=1e-6))
