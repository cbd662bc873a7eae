"""What a released version wrote must open in every later one. The released code itself writes the files here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hcedge import Classifier, Manifest
from hcedge.backends.probes import probe_errors
from hcedge.bundle.index import Bundle
from hcedge_export import check_parity, export, load_model

FORMAT_1_COMMIT = "4e3336c"
VARIANTS = ["cpu-fp32", "cpu-int8", "nvidia-fp16", "nvidia-int8"]
WRITE_AND_SCORE = """
import json, sys, pathlib, pillow_heif
sys.modules["pi_heif"] = pillow_heif  # That release imports the library under its earlier name.
import hcedge, tests.tiny
assert pathlib.Path(hcedge.__file__).is_relative_to(pathlib.Path.cwd())
folder = tests.tiny.build(pathlib.Path("written"))
for name in sys.argv[1:]:
    target, precision = name.split("-")
    classifier = hcedge.Classifier(folder / "bundle", "cpu", precision, target=target)
    results = classifier.predict_many(hcedge.Manifest(folder / "data/test.jsonl").pairs())
    (folder / f"{name}.json").write_text(json.dumps([result.score for result in results]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A model folder, a bundle and their scores, all written by the commit that released format 1."""
    source = tmp_path_factory.mktemp("release").resolve()
    archive = subprocess.run(["git", "archive", FORMAT_1_COMMIT], cwd=Path(__file__).parents[3], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the history that holds commit {FORMAT_1_COMMIT}")
    subprocess.run(["tar", "x"], cwd=source, input=archive.stdout, check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(source / "export")])}
    subprocess.run([sys.executable, "-c", WRITE_AND_SCORE, *VARIANTS], cwd=source, env=environment, check=True)
    for index in ("bundle/bundle.json", "model/model.json"):
        assert json.loads((source / "written" / index).read_text())["format_version"] == 1
    return source / "written"


def scores(predictor, released):
    return [result.score for result in predictor.predict_many(Manifest(released / "data" / "test.jsonl").pairs())]


def open_variant(bundle, name):
    target, precision = name.split("-")
    return Classifier(bundle, "cpu", precision, target=target)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_of_a_format_1_bundle_gives_its_releases_scores(released, name):
    expected = json.loads((released / f"{name}.json").read_text())
    assert scores(open_variant(released / "bundle", name), released) == pytest.approx(expected, abs=1e-6)


def test_a_format_1_bundle_keeps_its_figures_and_passes_its_own_probes(released):
    written = json.loads((released / "bundle" / "bundle.json").read_text())["variants"]
    for variant, original in zip(Bundle.read(released / "bundle").variants, written, strict=True):
        assert (
            variant.parity.measures["mean_difference"].value
            == original["parity"]["measures"]["mean_difference"]["value"]
        )
        limits = {name: graph.probe_limit for name, graph in variant.graphs.items()}
        assert list(limits.values()) == list(original["probe_limits"].values())
        backend, arrays = (
            open_variant(released / "bundle", variant.name).backend,
            dict(np.load(released / "bundle" / "probes.npz")),
        )
        errors = probe_errors(backend, arrays, {name: graph.probes for name, graph in variant.graphs.items()})
        assert all(0 < errors[name] <= limit for name, limit in limits.items())


def test_a_format_1_model_folder_gives_its_releases_scores(released):
    expected = [json.loads(line)["score"] for line in (released / "reference.jsonl").read_text().splitlines()]
    assert scores(load_model(released / "model").reference(), released) == pytest.approx(expected, abs=1e-5)


def test_scores_that_the_release_saved_still_serve_parity(released):
    assert check_parity(released / "bundle", released / "data" / "test.jsonl", released / "reference.jsonl").passed


def test_reuse_takes_the_towers_of_a_format_1_bundle(released, tmp_path):
    check = released / "data" / "test.jsonl"
    result = export(released / "model", tmp_path / "new", reuse=released / "bundle", check=check, targets=["cpu"])
    assert (result.problems, Bundle.read(result.bundle).format_version) == ([], 2)
    weights = "cpu-int8/image.onnx.data"
    assert (result.bundle / weights).read_bytes() == (released / "bundle" / weights).read_bytes()
