"""The workstation side of hcedge: train or import a model, export it, and prove parity."""

import os

from hcedge.errors import needs_extra

# OpenMP reads this as PyTorch loads. Its threads otherwise spin, which is several times slower beside a busy process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

with needs_extra("export,cpu", "training, exporting or running a PyTorch model"):
    import torch  # noqa: F401  (first, so that the message names it)

    from hcedge_export.bundling.checking import check_parity
    from hcedge_export.bundling.exporting import export
    from hcedge_export.errors import ExportError, GateError, ModelError
    from hcedge_export.explaining import explain
    from hcedge_export.model.loading import load_model
    from hcedge_export.model.upstream import Assumptions
    from hcedge_export.training.train import train

__all__ = [
    "Assumptions",
    "ExportError",
    "GateError",
    "ModelError",
    "check_parity",
    "explain",
    "export",
    "load_model",
    "train",
]
