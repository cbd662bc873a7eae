import gc
import sys

import pytest

from hcedge import Classifier
from hcedge.backends.trt import library
from hcedge.bundle.index import Bundle
from tests.standins import cuda_provider, tensorrt, tensorrt_rtx
from tests.standins.machine import install


@pytest.fixture(scope="session")
def tokenizer(bundle):
    return Bundle.read(bundle).load_tokenizer(bundle)


@pytest.fixture
def world(monkeypatch, tmp_path, tokenizer):
    """A machine with a GPU and a driver, but with no software that can use them yet."""
    monkeypatch.setattr(Bundle, "load_tokenizer", lambda *_: tokenizer)  # Parsing it is half of each start.
    world = tensorrt._World(folder=tmp_path)
    monkeypatch.setattr(tensorrt, "_world", world)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", world.driver)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path / "cache"))
    library.load_library.cache_clear()
    yield world
    library.load_library.cache_clear()
    if world.driver._alive() or world.objects:
        gc.collect()
    assert (world.driver._alive(), len(world.objects)) == (0, 0), "something on the GPU was never freed"


@pytest.fixture
def with_tensorrt(world, monkeypatch):
    install(monkeypatch, "tensorrt", tensorrt)


@pytest.fixture
def with_rtx(world, monkeypatch):
    install(monkeypatch, "tensorrt_rtx", tensorrt_rtx)
    world.driver._become("RTX 3050", 86, gigabytes=1)


@pytest.fixture
def provider(world, monkeypatch):
    return cuda_provider.Provider(monkeypatch)


@pytest.fixture(params=["tensorrt", "cuda"])
def device(request):
    """Each way to use a GPU, installed alone."""
    request.getfixturevalue({"tensorrt": "with_tensorrt", "cuda": "provider"}[request.param])
    return request.param


@pytest.fixture(scope="session")
def pairs(memes):
    return [(meme.image, "tea and cake " * (row % 7) ** 2 + meme.caption) for row, meme in enumerate(memes[:24])]


@pytest.fixture(scope="session")
def fp16_scores(bundle, pairs):
    with Classifier(bundle, "cpu", "fp16", threads=1, target="nvidia") as classifier:
        return pytest.approx([result.score for result in classifier.predict_many(pairs)], abs=1e-3)
