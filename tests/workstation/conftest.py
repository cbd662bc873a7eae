import pytest

from hcedge_export import load_model
from hcedge_export.bundling.selection import load_sample


@pytest.fixture(scope="session")
def model(tiny):
    return load_model(tiny / "model")


@pytest.fixture(scope="session")
def sample(model, memes):
    return load_sample(memes, model.preprocessor(), [])


@pytest.fixture(scope="session")
def training_manifest(tiny):
    return tiny / "data" / "train.jsonl"
