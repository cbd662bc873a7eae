"""TensorRT-RTX's own rules. The stand-in itself refuses to capture a context that compiles lazily."""

import json

import pytest

import hcedge
from hcedge import Classifier, DeviceError
from hcedge.backends.survey import best_device, survey
from tests.standins.driver import CUresult

pytestmark = pytest.mark.usefixtures("with_rtx")


def test_kernels_are_compiled_at_the_first_start_only(fp16_scores, bundle, pairs, world, tmp_path):
    def compiled_at_start():
        with Classifier(bundle) as classifier:
            count = len(world.compiled)
            world.compiled.clear()
            assert [result.score for result in classifier.predict_many(pairs)] == fp16_scores
        assert world.compiled == []
        return count

    first = compiled_at_start()
    assert (first >= 20, compiled_at_start()) == (True, 0)
    for path in (tmp_path / "cache").rglob("*.kernels"):
        path.write_bytes(b"damaged")
    assert (compiled_at_start(), compiled_at_start()) == (first, 0)


@pytest.mark.parametrize("capability", [75, 120])
def test_engines_are_built_for_the_card_that_is_present(bundle, world, capability):
    world.driver._capability = capability
    for engine in hcedge.build(bundle, precision="fp16"):
        assert (engine.verified, json.loads(engine.path.read_bytes())["targets"]) == (True, [capability])


@pytest.mark.parametrize(("capability", "rebuilt"), [(89, False), (75, True)])
def test_engines_that_were_built_with_no_gpu_serve_the_cards_that_they_cover(bundle, world, capability, rebuilt):
    world.driver._failing["cuInit"] = CUresult.CUDA_ERROR_NO_DEVICE
    assert not any(engine.verified for engine in hcedge.build(bundle, precision="fp16"))
    world.driver._failing.clear()
    world.builds.clear()
    world.driver._become("RTX", capability, gigabytes=2)
    Classifier(bundle).close()
    assert bool(world.builds) == rebuilt


def test_a_card_that_it_does_not_support_goes_on_to_cuda_and_says_why(provider, bundle, world, caplog):
    world.driver._become("H200", 90, gigabytes=1)
    assert (survey_of := dict(survey()))["cuda"].ready
    assert "does not support H200 (sm_90)" in survey_of["tensorrt"].detail
    assert not survey_of["tensorrt"].ready
    with Classifier(bundle) as classifier:
        assert (classifier.device, best_device()[0], world.builds) == ("cuda:0", "cuda", [])
    assert "Not tensorrt: TensorRT-RTX 1.7.1 does not support H200" in caplog.text
    with pytest.raises(DeviceError, match="does not support"):
        Classifier(bundle, "tensorrt")
