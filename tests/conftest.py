import json
import logging
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings
from PIL import Image

from hcedge import Classifier, Manifest
from hcedge.cli import main
from tests.releases import Release

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _undo_process_settings(monkeypatch):
    """The CLI owns its process, and here it runs in the tests' own."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    yield
    log = logging.getLogger("hcedge")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HCEDGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    if "HCEDGE_TINY" in os.environ:
        return Path(os.environ["HCEDGE_TINY"]).resolve()
    from tests.tiny import build

    return build(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def release_1(tmp_path_factory):
    """The release that wrote format 1 of models and bundles."""
    return Release("4e3336c", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def release_2(tmp_path_factory):
    """The release that wrote format 2 of models and bundles, and format 1 of known memes."""
    return Release("ad9f3c5", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def bundle(tiny):
    return tiny / "bundle"


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="session")
def manifest(tiny):
    return Manifest(tiny / "data" / "test.jsonl")


@pytest.fixture(scope="session")
def memes(manifest):
    return list(manifest)


@pytest.fixture(scope="session")
def reference_scores(tiny):
    return [json.loads(line)["score"] for line in (tiny / "reference.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def fp32(bundle):
    return Classifier(bundle, "cpu", "fp32")


@pytest.fixture(scope="session")
def data():
    """Real memes, which cannot be shipped with the project."""
    folder = Path(os.environ.get("HCEDGE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set HCEDGE_DATA to the folder of real memes")
    return folder


@pytest.fixture
def cli():
    """Runs `hcedge`, and checks its exit status. An exception that would be a traceback fails the test."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def write_manifest(tmp_path):
    """Writes memes or plain rows as JSON Lines."""

    def write(rows, name="memes.jsonl"):
        records = [
            row if isinstance(row, dict) else {"id": row.id, "img": row.image, "text": row.caption, "label": row.label}
            for row in rows
        ]
        (tmp_path / name).write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
        return tmp_path / name

    return write
