"""Checking a finished bundle against the model that it came from."""

import os

from hcedge.evaluation.parity import ParityReport, compare
from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.inference.predictor import Predictor
from hcedge.manifests import Memes
from hcedge_export.errors import ModelError
from hcedge_export.model.loading import ModelSource, load_model
from hcedge_export.model.upstream import Assumptions


def check_parity(
    bundle: str | os.PathLike[str] | Classifier,
    memes: Memes,
    reference: ModelSource,
    assumptions: Assumptions | None = None,
) -> ParityReport:
    """Check a bundle against a model, or against scores saved from it. Pass a `Classifier` to choose the variant."""
    classifier = bundle if isinstance(bundle, Classifier) else Classifier(bundle)
    return compare(classifier, memes, reference, lambda model: reference_for(classifier, model, assumptions)).report


def reference_for(classifier: Classifier, source: ModelSource, assumptions: Assumptions | None) -> Predictor:
    """Open the model's PyTorch reference, with the bundle's limits and its settings for long captions and views."""
    settings = classifier.preprocessor.settings
    model = load_model(source, assumptions).adjusted(
        long_captions=settings.long_captions, find_views=settings.find_views
    )
    if [output.name for output in model.outputs] != [output.name for output in classifier.outputs]:
        raise ModelError("the reference has other outputs than the bundle, so it is not the model that was exported")
    if model.fingerprint != classifier.bundle.model.fingerprint:
        log.warning("The reference is not the model that this bundle was exported from")
    return model.reference(classifier.preprocessor.limits)
