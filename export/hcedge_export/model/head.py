"""Hate-CLIPper's feature-interaction head."""

from itertools import pairwise
from typing import Literal, cast

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

Fusion = Literal["align", "cross"]


class HeadShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Layer widths, from input to output."""

    fusion: Fusion
    image_projection: tuple[int, ...]
    text_projection: tuple[int, ...]
    pre_output: tuple[int, ...]
    outputs: int = 1

    @property
    def dim(self) -> int:
        return self.image_projection[-1]

    @property
    def fused_width(self) -> int:
        return self.dim**2 if self.fusion == "cross" else self.dim

    @property
    def weight_count(self) -> int:
        stacks = (self.image_projection, self.text_projection, (self.fused_width, *self.pre_output, self.outputs))
        return sum(inputs * outputs for widths in stacks for inputs, outputs in pairwise(widths))


class Perceptron(nn.ModuleList):
    """Linear layers with dropout and a ReLU between each two."""

    def __init__(self, widths: tuple[int, ...], dropout: float) -> None:
        super().__init__(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.dropout = dropout

    @property
    def layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self))

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self):
            x = layer(functional.dropout(x.relu(), self.dropout, self.training) if index else x)
        return x


class Head(nn.Module):
    """From pooled CLIP features to logits. `dropout` is for the projections, the fusion and the pre-output layers."""

    def __init__(self, shape: HeadShape, dropout: tuple[float, float, float] = (0.2, 0.4, 0.1)) -> None:
        super().__init__()
        self.shape = shape
        self.image_projection = Perceptron(shape.image_projection, dropout[0])
        self.text_projection = Perceptron(shape.text_projection, dropout[0])
        self.projection_dropout = nn.Dropout(dropout[0])
        self.fusion_dropout = nn.Dropout(dropout[1])
        self.classifier = Perceptron((shape.fused_width, *shape.pre_output, shape.outputs), dropout[2])

    def fuse(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        image = functional.normalize(self.projection_dropout(self.image_projection(image_features)))  # [batch, n]
        text = functional.normalize(self.projection_dropout(self.text_projection(text_features)))  # [batch, n]
        if self.shape.fusion == "align":
            return image * text
        return torch.einsum("bi,bt->bit", image, text).flatten(1)  # [batch, n * n], image index major

    def forward(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.fusion_dropout(self.fuse(image_features, text_features)))
        return logits
