"""Opening the bundle or the model that a command was given."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.inputs.limits import Limits

if TYPE_CHECKING:
    from hcedge.bundle.settings import LongCaptions
    from hcedge.inference.classifier import Classifier
    from hcedge.inference.predictor import Predictor


def open_predictor(
    path: Path,
    device: dict[str, Any],
    checkpoint: dict[str, Any],
    long_captions: LongCaptions | None,
    limits: Limits,
    decisions: dict[str, Any] | None = None,
) -> Predictor:
    """Open a bundle as a classifier, or a model as its PyTorch reference."""
    from hcedge.bundle.index import is_model
    from hcedge.inference.classifier import Classifier

    decisions = decisions or {}
    if not is_model(path):
        if checkpoint or long_captions:
            raise click.UsageError("A bundle records its own settings: give model options to `hcedge export`.")
        return Classifier(path, **device, **decisions, limits=limits)
    if device.get("precision", "auto") not in ("auto", "fp32"):
        raise click.UsageError("A model runs as the FP32 reference: `hcedge export` makes the other precisions.")
    if "known" in decisions:
        raise click.UsageError("--known needs a bundle. Make one from this model with `hcedge export`.")
    from hcedge_export import Assumptions, load_model

    model = load_model(path, Assumptions(**checkpoint)).adjusted(decisions.get("threshold"), long_captions)
    return model.reference(limits, device.get("device", "auto"), device.get("threads"))


def open_reference(classifier: Classifier, checkpoint: dict[str, Any], model: Path) -> Predictor:
    """Open the PyTorch reference that a bundle is checked against."""
    from hcedge_export import Assumptions
    from hcedge_export.bundling.checking import reference_for

    return reference_for(classifier, model, Assumptions(**checkpoint))
