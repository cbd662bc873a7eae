"""A pytest plugin that gives a whole session the stand-ins: `pytest -p tests.standins.machine tests/gpu -m gpu`."""

import importlib.machinery
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.standins import cuda_provider, tensorrt


def install(monkeypatch, name, standin):
    monkeypatch.setattr(standin, "__spec__", importlib.machinery.ModuleSpec(name, None))
    monkeypatch.setattr(standin, "__name__", name)
    monkeypatch.setitem(sys.modules, name, standin)


def pytest_configure(config):
    if "HCEDGE_BUNDLE" not in os.environ:
        import torch  # noqa: F401  It looks into the real CUDA bindings as it loads.
    monkeypatch, plans = pytest.MonkeyPatch(), tempfile.TemporaryDirectory()
    config.add_cleanup(plans.cleanup)
    tensorrt._world.folder = Path(plans.name)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", tensorrt._world.driver)
    install(monkeypatch, "tensorrt", tensorrt)
    cuda_provider.Provider(monkeypatch)
