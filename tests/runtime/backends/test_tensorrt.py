"""Building, caching and loading TensorRT engines, on strict stand-ins."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hcedge
from hcedge import BundleError, Classifier, DeviceError, EngineOptions
from hcedge.backends.trt.library import load_library
from tests.standins import tensorrt

pytestmark = pytest.mark.usefixtures("with_tensorrt")

GRAPHS = ["image", "text", "head"]


def built(world):
    graphs = [graph for graph, _ in world.builds]
    world.builds.clear()
    return graphs


def test_auto_prefers_tensorrt_in_fp16_and_says_what_it_does(bundle, caplog):
    caplog.set_level(logging.INFO, "hcedge")
    with Classifier(bundle) as classifier:
        assert (classifier.device, classifier.variant) == ("tensorrt:0", "nvidia-fp16")
    assert "Building a TensorRT 10.3.0 engine" in caplog.text
    assert "Running nvidia-fp16 on Stand-in (sm_87), TensorRT 10.3.0" in caplog.text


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
    assert all(engine.verified for engine in hcedge.build(bundle, precision="fp16"))
    world.distort = lambda _, result: distort(result)
    with pytest.raises(DeviceError, match=r"nvidia-fp16 gives wrong answers on Stand-in.*image error"):
        Classifier(bundle)
    with pytest.raises(DeviceError, match="wrong answers"):
        hcedge.build(bundle, precision="fp16")


@pytest.mark.parametrize(
    ("step", "message", "expected"),
    [
        ("parse", "In node 7: unsupported", "cannot read .*image.onnx: In node 7: unsupported"),
        ("build", "Could not find any implementation", "cannot build .*: Could not find any implementation"),
        ("build", "Error Code 2: OutOfMemory", "OutOfMemory.*--max-batch.*--workspace"),
        ("load", "Cuda Runtime (out of memory)", "--max-batch"),
        ("start", "CUDA initialization failure with error: 35", "cannot start: CUDA initialization failure"),
        ("run", "Cask convolution execution", "cannot run the image engine: Cask"),
    ],
)
def test_tensorrts_own_errors_are_reported_and_auto_does_not_hide_them(bundle, world, step, message, expected):
    world.errors[step] = message
    with pytest.raises(DeviceError, match=expected):
        Classifier(bundle)
    assert len(world.builds) <= 3


def test_a_profile_that_is_refused_gives_tensorrts_reason(bundle, world):
    world.errors["profile"] = "Profile 1 has been chosen by another IExecutionContext"
    with pytest.raises(DeviceError, match="cannot choose a profile: Profile 1 has been chosen"):
        Classifier(bundle, engine_options=EngineOptions(16))


def test_an_engine_that_cannot_be_captured_still_runs_and_says_so(bundle, world, memes, reference_scores, caplog):
    world.errors["capture"] = "operation not permitted when stream is capturing"
    with Classifier(bundle) as classifier:
        assert classifier.predict(memes[0].image, memes[0].caption).score == pytest.approx(
            reference_scores[0], abs=0.01
        )
    assert "without a CUDA graph" in caplog.text


def test_the_cli_builds_and_proves_parity_with_no_torch(cli, bundle, tiny, manifest, world):
    assert cli("build", bundle, "--max-batch", 4, "--workspace", 256).stdout.count(" verified") == 6
    assert {workspace for _, workspace in world.builds} == {256 << 20}
    built(world)
    command = ("parity", bundle, manifest.path, "--reference", tiny / "reference.jsonl", "--max-batch", 4, "--json")
    for precision in ("fp16", "int8"):
        report = json.loads(cli(*command, "--precision", precision).stdout)
        assert (report["variant"], report["passed"], built(world)) == (f"nvidia-{precision}", True, [])
    assert "ready: Stand-in (sm_87)" in cli("info").stdout


def test_small_and_large_batches_have_a_profile_each(bundle, world):
    world.driver._become("Large", 90, gigabytes=4)
    with Classifier(bundle) as classifier:
        assert classifier.backend.max_batch == 32
    profiles = {shapes[0][0]: profile for graph, profile, *shapes in world.runs if graph == "image"}
    assert profiles == {1: 0, 2: 0, 4: 0, 8: 0, 16: 1, 32: 1}


def test_weights_that_change_during_a_build_never_reach_an_engine(bundle_copy, world, monkeypatch):
    def overwrite_then_parse(parser, model):
        for path in bundle_copy.rglob("*.data"):
            path.write_bytes(bytes(path.stat().st_size))
        return parse(parser, model)

    weights, parse = (bundle_copy / "nvidia-fp16/image.onnx.data").read_bytes(), tensorrt.OnnxParser.parse_from_file
    monkeypatch.setattr(tensorrt.OnnxParser, "parse_from_file", overwrite_then_parse)
    with pytest.raises(BundleError, match=r"text\.onnx\.data is damaged"):
        Classifier(bundle_copy)
    assert [path.read_bytes() for path in world.folder.glob("tmp*/*.data")] == [weights]


def test_an_old_driver_is_told_which_install_fits_it(bundle, world, tmp_path, monkeypatch):
    def install(major):
        metadata = tmp_path / str(major) / f"tensorrt_cu{major}_libs-11.0.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: tensorrt_cu{major}_libs")
        monkeypatch.syspath_prepend(metadata.parents[1])

    world.driver._version = 12040
    install(13)
    with pytest.raises(DeviceError, match=r"CUDA 13.*only CUDA 12\.4\. Install driver 580.*\[tensorrt-cu12\]"):
        Classifier(bundle)
    install(12)
    Classifier(bundle).close()
