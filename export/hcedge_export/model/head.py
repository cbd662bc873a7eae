"""Hate-CLIPper's feature-interaction head, with an optional linear path beside it."""

from itertools import pairwise
from typing import Literal, cast

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

Fusion = Literal["align", "cross", "cross_nd", "concat", "cmaf", "align_concat"]

# These are the rates of upstream's run script.
_PROJECTION_DROPOUT, _FUSION_DROPOUT, _CLASSIFIER_DROPOUT = 0.2, 0.4, 0.1
_ATTENTION_REDUCTION = 4  # cmaf's queries and keys are this many times narrower than the projections.


def fused_width(fusion: str, dim: int) -> int:
    return {"align": dim, "concat": 2 * dim, "cmaf": 2 * dim, "align_concat": 3 * dim}.get(fusion, dim**2)


class HeadShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fusion, and the widths of each stack of layers from its input to its output."""

    fusion: Fusion
    image_projection: tuple[int, ...]
    text_projection: tuple[int, ...]
    pre_output: tuple[int, ...]
    outputs: int = 1
    linear: bool = False
    """Whether a linear function of both towers' features is added to the logits."""

    @property
    def dim(self) -> int:
        return self.image_projection[-1]

    @property
    def is_cross(self) -> bool:
        return self.fusion in ("cross", "cross_nd")

    @property
    def fused_width(self) -> int:
        return fused_width(self.fusion, self.dim)

    @property
    def feature_width(self) -> int:
        """The width of both towers' features side by side."""
        return self.image_projection[0] + self.text_projection[0]

    @property
    def weight_count(self) -> int:
        stacks = [self.image_projection, self.text_projection, (self.fused_width, *self.pre_output, self.outputs)]
        stacks += [(self.feature_width, self.outputs)] if self.linear else []
        return sum(inputs * outputs for widths in stacks for inputs, outputs in pairwise(widths))


class Perceptron(nn.ModuleList):
    """Linear layers with a ReLU and dropout between each two."""

    def __init__(self, widths: tuple[int, ...], dropout: float) -> None:
        super().__init__(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.dropout = dropout

    @property
    def layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self))

    def forward(self, x: Tensor) -> Tensor:
        return self.after_first(self.layers[0](x))

    def after_first(self, x: Tensor) -> Tensor:
        for layer in self.layers[1:]:
            x = layer(functional.dropout(x.relu(), self.dropout, self.training))
        return x


class Head(nn.Module):
    """Turns the towers' pooled features into logits."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        self.image_projection = Perceptron(shape.image_projection, _PROJECTION_DROPOUT)
        self.text_projection = Perceptron(shape.text_projection, _PROJECTION_DROPOUT)
        self.projection_dropout = nn.Dropout(_PROJECTION_DROPOUT)
        self.fusion_dropout = nn.Dropout(_FUSION_DROPOUT)
        self.classifier = Perceptron((shape.fused_width, *shape.pre_output, shape.outputs), _CLASSIFIER_DROPOUT)
        if shape.fusion == "cmaf":
            self.query, self.key = (nn.Linear(shape.dim, max(shape.dim // _ATTENTION_REDUCTION, 1)) for _ in range(2))
        if shape.linear:
            self.linear = nn.Linear(shape.feature_width, shape.outputs)

    def project(self, image_features: Tensor, text_features: Tensor) -> tuple[Tensor, Tensor]:
        """Project each tower's features to unit vectors [batch, n]."""
        image = functional.normalize(self.projection_dropout(self.image_projection(image_features)))
        return image, functional.normalize(self.projection_dropout(self.text_projection(text_features)))

    def fuse(self, image: Tensor, text: Tensor) -> Tensor:
        match self.shape.fusion:
            case "align":
                return image * text
            case "concat":
                return torch.cat([image, text], dim=1)
            case "align_concat":
                return torch.cat([image * text, image, text], dim=1)
            case "cmaf":  # Each modality is weighted by how well its query matches the other's key.
                matches = [
                    (self.query(a).relu() * self.key(b).relu()).sum(1) for a, b in ((image, text), (text, image))
                ]
                weights = torch.stack(matches, dim=1).softmax(dim=1)
                return torch.cat([image * weights[:, :1], text * weights[:, 1:]], dim=1)
        matrix = torch.einsum("bi,bt->bit", image, text)  # This is the feature interaction matrix, [image, text].
        return (matrix - (image * text).diag_embed() if self.shape.fusion == "cross_nd" else matrix).flatten(1)

    def cross_weights(self) -> tuple[Tensor, Tensor]:
        """Return views of the first layer's weights: all as [m * n, n], and those of the diagonal as [m, n]."""
        weight, n = self.classifier.layers[0].weight, self.shape.dim
        return weight.view(-1, n), weight[:, :: n + 1]

    def forward(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        logits = self._fusion_logits(*self.project(image_features, text_features))
        return logits + self.linear_logits(image_features, text_features) if self.shape.linear else logits

    def linear_logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        return self.linear.forward(torch.cat([image_features, text_features], dim=1))

    def _fusion_logits(self, image: Tensor, text: Tensor) -> Tensor:
        if self.training or not self.shape.is_cross:
            return self.classifier.forward(self.fusion_dropout(self.fuse(image, text)))
        # Σ W[k, i, t] image[i] text[t] is computed without the matrix, by contracting with the text and then the image.
        weight, diagonal = self.cross_weights()
        first = torch.einsum("bki,bi->bk", (text @ weight.T).unflatten(1, (-1, self.shape.dim)), image)
        if self.shape.fusion == "cross_nd":
            first = first - (image * text) @ diagonal.T
        return self.classifier.after_first(first + self.classifier.layers[0].bias)
