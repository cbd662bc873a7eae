"""ONNX Runtime's CUDA provider, on a strict stand-in."""

import os
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import onnxruntime
import pytest

from hcedge import Classifier, DeviceError, EngineOptions
from hcedge.backends.batching import run_rows
from hcedge.backends.survey import best_device
from hcedge.bundle.documents import write_document
from hcedge.bundle.files import File
from hcedge.bundle.graphs import Axis, Graph, Signature, Tensor
from hcedge.bundle.index import Bundle
from tests.standins.cuda_provider import CUDA

SHAPES = {"image": 4, "text": 4 * 3, "head": 4}


@pytest.fixture
def fused_bundle(bundle_copy):
    """A bundle whose towers have a second form. Its operators do not matter here, so it is a copy of the first."""
    index = Bundle.read(bundle_copy)
    (variant,) = (variant for variant in index.variants if variant.name == "nvidia-fp16")
    for name in ("image", "text"):
        path = bundle_copy / variant.graphs[name].onnx.path
        fused = shutil.copy(path, path.with_suffix(".cuda.onnx"))
        variant.graphs[name] = msgspec.structs.replace(variant.graphs[name], cuda=File.describe(bundle_copy, fused))
    write_document(bundle_copy / "bundle.json", index)
    return bundle_copy


def running(provider, classifier, memes):
    """The graphs that a call launches, each with whether it is a CUDA graph."""
    provider.launches.clear()
    classifier.predict(memes[0].image, "tea")
    return {name: bool(dict(provider.sessions)[name].get("enable_cuda_graph")) for name in provider.launches}


@pytest.mark.parametrize("index", [0, 1])
def test_each_shape_is_captured_once_and_the_start_is_quiet(provider, fused_bundle, memes, capsys, caplog, index):
    with Classifier(fused_bundle, f"cuda:{index}") as classifier:
        assert running(provider, classifier, memes) == {"image.cuda": True, "text.cuda": True, "head": True}
    captured = [name.removesuffix(".cuda") for name in provider.captures]
    assert {name: captured.count(name) for name in SHAPES} == SHAPES
    assert {options.get("device_id", 0) for _, options in provider.sessions} == {index}
    assert (capsys.readouterr().err, caplog.text, provider.log_level) == ("", "", 2)


@pytest.mark.parametrize("fault", ["wrong answers", "no CUDA kernel"])
def test_fused_graphs_that_fail_give_way_to_the_plain_ones(provider, world, fused_bundle, memes, caplog, fault):
    if fault == "wrong answers":
        world.distort = lambda name, result: result * (np.nan if name == "text.cuda" else 1)
    else:
        provider.unloadable.add("text.cuda")
    with Classifier(fused_bundle) as classifier:
        assert running(provider, classifier, memes) == {"image": True, "text": True, "head": True}
    assert "without fused operators" in caplog.text
    assert fault in caplog.text


def test_wrong_answers_in_every_form_are_refused(provider, world, fused_bundle):
    world.distort = lambda name, result: result * np.nan
    with pytest.raises(DeviceError, match="wrong answers"):
        Classifier(fused_bundle)


def test_tensorrt_never_reads_the_fused_graphs(with_tensorrt, world, fused_bundle):
    Classifier(fused_bundle).close()
    assert not [graph for graph, _ in world.builds if "cuda" in graph]


def test_what_cannot_be_captured_still_runs_and_says_so(provider, fused_bundle, memes, caplog):
    provider.partly_on_cpu.add("image.cuda")
    with Classifier(fused_bundle) as classifier:
        assert running(provider, classifier, memes) == {"image.cuda": False, "text.cuda": True, "head": True}
    assert "image.cuda.onnx runs without a CUDA graph" in caplog.text
    provider.breaks_capture = True
    with Classifier(fused_bundle) as classifier:
        assert running(provider, classifier, memes) == {"image": False, "text": False, "head": False}
    assert "without CUDA graphs" in caplog.text


def test_releases_whose_cuda_graphs_spoil_each_other_run_without_them(provider, fused_bundle, memes, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with Classifier(fused_bundle) as classifier:
        assert running(provider, classifier, memes) == {"image.cuda": False, "text.cuda": False, "head": False}


@pytest.mark.parametrize(("version", "waits"), [("1.23.2", 3), ("1.32.0", 0)])
def test_pinned_memory_stays_bounded_and_few_runs_wait(provider, world, bundle, monkeypatch, version, waits):
    monkeypatch.setattr(onnxruntime, "__version__", version)
    with Classifier(bundle, engine_options=EngineOptions(1)) as classifier:
        for _ in range(200):
            run_rows(classifier.backend, "text", {"token_ids": np.ones((1, 2), np.int32), "lengths": [2]})
        assert max(session.pinned_buffers for session in world.objects) < 64
    assert len(provider.waits) == waits


def add_convolution(folder, dtype):
    """Give nvidia-fp16 a further graph with three widths, which doubles its input with a convolution."""
    onnx, index = pytest.importorskip("onnx"), Bundle.read(folder)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]> doubling (float[n, 1, 1, w] x) => (float[n, 1, 1, w] y) {{
            weight = Constant<value = float[1, 1, 1, 1] {{2}}>()
            typed_weight = Cast<to = {getattr(onnx.TensorProto, dtype)}>(weight)
            typed = CastLike(x, typed_weight)
            doubled = Conv(typed, typed_weight)
            y = Cast<to = 1>(doubled)
        }}""")
    onnx.save(model, folder / "doubling.onnx")
    (folder / "doubling.onnx.data").write_bytes(b"unused")
    with np.load(folder / index.probes.path) as saved:
        arrays = dict(saved, x=np.ones((1, 1, 1, 4), np.float32), y=np.full((1, 1, 1, 4), 2, np.float32))
    np.savez(folder / index.probes.path, **arrays)
    rows = Tensor("float32", (1, 1, "w"))
    signature = Signature({"x": rows}, {"y": rows}, 1, {"w": Axis(1, 4, (4, 8, 16))}, max_batch=1)
    names = ("doubling.onnx", "doubling.onnx.data", index.probes.path)
    *files, probes = (File.describe(folder, folder / name) for name in names)
    (variant,) = (variant for variant in index.variants if variant.name == "nvidia-fp16")
    variant.graphs["doubling"] = Graph(*files, signature, {"x": "x", "y": "y"}, 0.001)
    write_document(folder / "bundle.json", msgspec.structs.replace(index, probes=probes))


@pytest.mark.parametrize(("dtype", "max_batch", "sessions"), [("FLOAT16", 16, 3), ("FLOAT", 1, 1)])
def test_convolutions_are_planned_once_unless_memory_is_short(provider, bundle_copy, dtype, max_batch, sessions):
    add_convolution(bundle_copy, dtype)
    with Classifier(bundle_copy, engine_options=EngineOptions(max_batch)) as classifier:
        provider.plans.clear()
        for width in (16, 4, 8, 16, 4):
            (doubled,) = run_rows(classifier.backend, "doubling", {"x": np.ones((1, 1, 1, width), np.float32)})["y"]
            assert doubled.tolist() == [[[2] * width]]
    assert len(provider.plans) == (0 if sessions > 1 else 5)
    uses_tf32 = [options["use_tf32"] for name, options in provider.sessions if name == "doubling"]
    assert uses_tf32 == [dtype == "FLOAT16"] * sessions


def test_without_cudnn_auto_goes_on_at_once_and_says_what_to_install(provider, bundle, caplog):
    provider.has_cudnn = False
    with pytest.raises(DeviceError, match=r"cuDNN is unavailable.*onnxruntime-gpu\[cuda,cudnn\]"):
        Classifier(bundle, "cuda")
    assert Classifier(bundle).device == best_device()[0] == "cpu"
    assert ("Not cuda" in caplog.text, "Trying again" in caplog.text) == (True, False)


def test_a_provider_that_does_not_start_is_never_silently_the_cpu(provider, bundle, monkeypatch, capsys, caplog):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas"))
    provider.starts = False
    with pytest.raises(DeviceError, match="could not start its CUDA provider"):
        Classifier(bundle, "cuda")
    assert capsys.readouterr() == ("", "Failed to load libcublas\n")
    assert Classifier(bundle).device == "cpu"
    assert "Not cuda" in caplog.text


def test_an_old_driver_is_told_which_wheel_fits_it(provider, world, bundle):
    world.driver._version = 12080
    with pytest.raises(DeviceError, match=r"only CUDA 12\.8\. Install driver 580.*onnxruntime-gpu.*<1\.27"):
        Classifier(bundle)


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="the GPU wheel is installed")
def test_the_cpu_wheel_is_named_with_advice_that_removes_both(bundle):
    with pytest.raises(DeviceError, match=r"CPU build.*uninstall -y onnxruntime onnxruntime-gpu.*\[gpu\]"):
        Classifier(bundle, "cuda")


def test_what_is_left_after_removing_one_of_two_wheels_is_explained(bundle, tmp_path):
    (tmp_path / "onnxruntime" / "capi").mkdir(parents=True)
    program = (
        "import sys, importlib.util, importlib.machinery as machinery\n"
        "spec = machinery.PathFinder.find_spec('onnxruntime', [sys.argv[2]])\n"
        "sys.modules['onnxruntime'] = importlib.util.module_from_spec(spec)\n"
        "import hcedge\n"
        "try: hcedge.Classifier(sys.argv[1], 'cpu')\n"
        "except hcedge.HcedgeError as error: print(error)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, bundle, tmp_path], text=True, env=os.environ)
    assert "uninstall -y onnxruntime onnxruntime-gpu" in output
