"""Run a Hate-CLIPper bundle, with no torch.

>>> from hcedge import Classifier
>>> result = Classifier("bundle").predict("meme.png", "its caption")
>>> result.score, result.label
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hcedge.errors import (
    BundleError,
    DeviceError,
    HcedgeError,
    InferenceError,
    InputError,
    KnownError,
    ManifestError,
    MissingExtraError,
    OverloadedError,
    UnreadTextError,
)
from hcedge.version import __version__ as __version__

if TYPE_CHECKING:
    from hcedge.backends import EngineOptions
    from hcedge.backends.building import build
    from hcedge.evaluation.accuracy import evaluate
    from hcedge.evaluation.drift import DriftMonitor
    from hcedge.inference.asynchronous import AsyncClassifier
    from hcedge.inference.classifier import Classifier
    from hcedge.inference.known import export_known, forget, import_known
    from hcedge.inference.occlusion import why
    from hcedge.inference.prediction import Match, Prediction
    from hcedge.inference.remembering import move_known, remember
    from hcedge.inputs.limits import Limits
    from hcedge.manifests import Columns, Manifest
    from hcedge.reports.review import review
    from hcedge.results.writing import write_results

# ONNX Runtime reads this as it loads. Otherwise it reports usage over the network, from a thread that also hangs or
# crashes forked workers as they exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "AsyncClassifier",
    "BundleError",
    "Classifier",
    "Columns",
    "DeviceError",
    "DriftMonitor",
    "EngineOptions",
    "HcedgeError",
    "InferenceError",
    "InputError",
    "KnownError",
    "Limits",
    "Manifest",
    "ManifestError",
    "Match",
    "MissingExtraError",
    "OverloadedError",
    "Prediction",
    "UnreadTextError",
    "build",
    "evaluate",
    "export_known",
    "forget",
    "import_known",
    "move_known",
    "remember",
    "review",
    "why",
    "write_results",
]

# Loaded on first use, so that `hcedge --help` does not wait for NumPy.
_MODULES = {
    "AsyncClassifier": "inference.asynchronous",
    "Classifier": "inference.classifier",
    "Columns": "manifests",
    "EngineOptions": "backends",
    "build": "backends.building",
    "Limits": "inputs.limits",
    "Manifest": "manifests",
    "Match": "inference.prediction",
    "remember": "inference.remembering",
    "review": "reports.review",
    "why": "inference.occlusion",
    "DriftMonitor": "evaluation.drift",
    "forget": "inference.known",
    "export_known": "inference.known",
    "import_known": "inference.known",
    "move_known": "inference.remembering",
    "Prediction": "inference.prediction",
    "evaluate": "evaluation.accuracy",
    "write_results": "results.writing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'hcedge' has no attribute {name!r}")
        return getattr(import_module(f"hcedge.{_MODULES[name]}"), name)
