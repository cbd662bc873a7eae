import pytest

from hcedge_export import load_model
from hcedge_export.bundling import exporting
from hcedge_export.bundling.selection import load_sample


@pytest.fixture(autouse=True)
def _without_ocr_graphs(request, monkeypatch):
    """OCR's real networks take seconds to export, so only the tests that are marked `with_ocr` get them."""
    if not request.node.get_closest_marker("with_ocr"):
        monkeypatch.setattr(exporting, "ocr_available", lambda: False)


@pytest.fixture(autouse=True)
def _without_openvino_forms(request, monkeypatch):
    """The form for OpenVINO takes a second pass through the gate, so only its own tests get it."""
    if "openvino" not in request.path.name:
        monkeypatch.setattr(exporting, "openvino_available", lambda: False)


@pytest.fixture(scope="session")
def model(tiny):
    return load_model(tiny / "model")


@pytest.fixture(scope="session")
def sample(model, memes):
    return load_sample(memes, model.preprocessor(), [])


@pytest.fixture(scope="session")
def training_manifest(tiny):
    return tiny / "data" / "train.jsonl"
