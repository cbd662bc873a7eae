import io

import pytest
from PIL import Image

from tests.services.serving.servers import serving


@pytest.fixture(scope="session")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    options = ["--limit", "file_megabytes=1", "--upload-seconds", "2", "--max-pending", "8"]
    with serving(bundle, *options, "--known", folder / "known", "--unix-socket", folder / "s", prelude="") as started:
        started.known, started.socket = folder / "known", folder / "s"
        yield started


@pytest.fixture(scope="session")
def slow_image():
    """A small file that takes long to decode."""
    Image.new("1", (4000, 4000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def pair(memes):
    return memes[0].image.read_bytes(), memes[0].caption
