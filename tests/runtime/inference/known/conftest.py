import pytest

from tests.runtime.inference.known.drawn import open_known


@pytest.fixture
def known(tmp_path):
    return open_known(tmp_path / "decisions ?#%")
