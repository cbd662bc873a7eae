"""The paper's interpretability method: grouping hateful memes by the interactions that trigger the model."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hcedge.bundle.settings import main_outputs
from hcedge.errors import ManifestError
from hcedge.evaluation.parity import truth_if_any
from hcedge.host.progress import log, progress
from hcedge.inference.decisions import identity
from hcedge.inference.score_table import Failure
from hcedge.inputs.limits import Limits
from hcedge.manifests import Meme, Memes, as_manifest
from hcedge.reports.markup import contact_sheet, page, tag
from hcedge_export.errors import ModelError
from hcedge_export.features.cache import open_cache
from hcedge_export.features.extraction import Example, extract_features
from hcedge_export.model.head import Head
from hcedge_export.model.loading import ModelSource, load_model
from hcedge_export.model.upstream import Assumptions

_DIRECTION_SHARE, _MATRIX_SHARE = 0.2, 0.1
_SHOWN = 10
_RESTARTS = 10
_GRAM_COLUMNS = 8192  # This many columns are converted to float at a time.


@dataclass(frozen=True)
class Explanation:
    summary: str
    model: str
    """The identity of the model, as its PyTorch reference has it."""
    clusters: list[list[Meme]]
    """The largest cluster comes first. Within each, the memes nearest its centre come first."""
    failures: list[Failure]


def explain(
    model: ModelSource,
    memes: Memes,
    *,
    clusters: int = 15,
    seed: int = 0,
    assumptions: Assumptions | None = None,
    limits: Limits | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Explanation:
    """Cluster the memes labelled hateful by their trigger vectors. Without labels, cluster the flagged ones.

    A trigger vector marks the interactions that are both among the top and bottom 20% of the paper's D, and among the
    top and bottom 10% of the meme's own interaction matrix. With align fusion that matrix is a diagonal. A cross head
    of width 1024 takes about 1 MB of memory for each meme.
    """
    model, manifest = load_model(model, assumptions), as_manifest(memes)
    head, outputs = model.head.eval(), main_outputs(model.outputs)
    if not (head.shape.is_cross or head.shape.fusion == "align"):
        raise ModelError(
            f"{head.shape.fusion} fusion has no interaction matrix: explain needs align, cross or cross_nd"
        )
    truth = truth_if_any(manifest, outputs)
    listed = [meme for row, meme in enumerate(manifest) if truth is None or truth[row].any()]
    _check_enough(len(listed), clusters)
    with open_cache(cache) as features:
        results = extract_features(listed, model.backbone, model.preprocessor(limits), features)
    thresholds = torch.tensor([output.threshold for output in outputs])
    salient = tails(direction(head, len(outputs)), _DIRECTION_SHARE)
    hateful, vectors = [], []
    with torch.no_grad():
        for meme, result in zip(listed, progress(results, "Trigger vectors"), strict=True):
            if isinstance(result, Example):
                pair = torch.tensor(result.features.image[:1]), torch.tensor(result.features.text[:1])
                if truth is not None or (head(*pair)[0, : len(outputs)].sigmoid() >= thresholds).any():
                    hateful.append(meme)
                    vectors.append(tails(head.fuse(*head.project(*pair))[0], _MATRIX_SHARE)[salient])
    _check_enough(len(hateful), clusters)
    summary = (
        f"{len(hateful)} memes {'flagged by the model' if truth is None else 'labelled hateful'}, by trigger vector"
    )
    grouped = [[hateful[row] for row in rows] for rows in cluster(vectors, clusters, seed)]
    name = identity(model.fingerprint, "pytorch-reference", model.outputs, model.preprocessing)
    return Explanation(
        f"{summary}, for the model {name}", name, grouped, [result for result in results if isinstance(result, Failure)]
    )


def direction(head: Head, outputs: int) -> Tensor:
    """Return the paper's D: the gradient of the loss for the non-hateful class, at an interaction matrix of 0."""
    matrix = torch.zeros(1, head.shape.fused_width, requires_grad=True)
    logits = head.classifier(matrix)[:, :outputs]
    loss = functional.binary_cross_entropy_with_logits(logits, torch.zeros_like(logits))
    gradient = torch.autograd.grad(loss, matrix)[0][0]
    if not gradient.any():
        log.warning("No hidden unit is active at a matrix of 0, so every interaction counts as salient")
    return gradient


def tails(values: Tensor, share: float) -> Tensor:
    """Return which values are among the highest or the lowest `share`."""
    low, high = np.quantile(values.numpy(), [share, 1 - share])
    return (values <= float(low)) | (values >= float(high))


def cluster(vectors: list[Tensor], count: int, seed: int) -> list[list[int]]:
    """Run k-means on binary vectors, and return each cluster's rows.

    Vectors with more entries than there are memes are first embedded by the eigenvectors of their Gram matrix, which
    keeps every distance and needs only one dimension for each meme.
    """
    from sklearn.cluster import KMeans

    points = torch.stack(vectors)
    if points.shape[1] > len(points):
        gram = sum((part @ part.T).double() for part in map(Tensor.float, points.split(_GRAM_COLUMNS, dim=1)))
        values, axes = torch.linalg.eigh(gram)
        points = axes * values.clamp(min=0).sqrt()
    distances = KMeans(count, n_init=_RESTARTS, random_state=seed).fit_transform(points.double().numpy())
    typical_first = distances.min(axis=1).argsort(kind="stable")
    members = ([int(row) for row in typical_first if distances[row].argmin() == index] for index in range(count))
    return sorted(filter(None, members), key=len, reverse=True)


def explanation_page(explanation: Explanation, embed: Limits | None) -> str:
    body = [tag("p", f"{explanation.summary}. Each cluster shows up to {_SHOWN} of its most typical.")]
    for number, memes in enumerate(explanation.clusters, start=1):
        body += contact_sheet(f"Cluster {number}: {len(memes)} memes", ((meme, "") for meme in memes[:_SHOWN]), embed)
    return page("Explanation", *body)


def _check_enough(memes: int, clusters: int) -> None:
    if memes < clusters:
        raise ManifestError(
            f"{memes} hateful memes are too few for {clusters} clusters: add memes, or lower --clusters"
        )
