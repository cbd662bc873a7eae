"""The CUDA backend's logic, on real ONNX Runtime sessions that claim to be on a GPU."""

import onnxruntime
import pytest

from hcedge import Classifier, DeviceError

CUDA = "CUDAExecutionProvider"


@pytest.fixture
def gpu_wheel(monkeypatch):
    """The GPU wheel lists CUDA whether or not it can start."""
    state = {"starts": True, "options": [], "outputs": set()}
    bind_output = onnxruntime.IOBinding.bind_output

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **settings):
            state["options"] += [provider[1] for provider in providers if provider[0] == CUDA]
            super().__init__(path, options, providers=["CPUExecutionProvider"], **settings)

        def get_providers(self):
            return [CUDA] * state["starts"] + super().get_providers()

    def bind_on_cpu(binding, name, *device):
        state["outputs"].add(device)
        bind_output(binding, name)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", bind_on_cpu)
    return state


def test_cuda_runs_fp16_through_io_binding(gpu_wheel, bundle, manifest, reference_scores):
    classifier = Classifier(bundle, "cuda:1")
    assert (classifier.device, classifier.variant) == ("cuda:1", "nvidia-fp16")
    assert [result.score for result in classifier.predict_many(manifest.pairs())] == pytest.approx(
        reference_scores, abs=0.005
    )
    assert gpu_wheel["outputs"] == {("cuda", 1)}
    assert all(options == {"device_id": 1, "use_tf32": 0} for options in gpu_wheel["options"])


def test_a_provider_that_does_not_start_is_an_error_and_not_the_cpu(gpu_wheel, bundle, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas"))
    gpu_wheel["starts"] = False
    with pytest.raises(DeviceError, match="could not start its CUDA provider"):
        Classifier(bundle, "cuda")
    assert capsys.readouterr() == ("", "Failed to load libcublas\n")


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="the GPU wheel is installed")
def test_the_cpu_wheel_is_named_as_the_cause(bundle):
    with pytest.raises(DeviceError, match=r"CPU build.*\[gpu\]"):
        Classifier(bundle, "cuda")
