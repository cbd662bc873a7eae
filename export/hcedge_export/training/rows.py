"""Labelled features in the form that the head is fitted to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hcedge.arrays import Floats
from hcedge.inference.towers import Features, pair_views

_BATCH = 64


@dataclass(frozen=True)
class Rows:
    """The features of every view of some memes, with the memes' labels."""

    image: Tensor  # [views, width]
    text: Tensor  # [views, width]
    counts: Tensor  # [memes], how many views each has
    truth: Tensor  # [memes, outputs], with NaN where a label is not known
    weights: Tensor  # [memes], with a mean of 1
    main: int = 1
    """How many outputs come before the auxiliary ones."""

    @classmethod
    def of(cls, memes: Sequence[Features], truth: Floats, main: int = 1, weights: Floats | None = None) -> "Rows":
        image, text, counts = map(torch.tensor, pair_views(memes))
        relative = torch.ones(len(memes)) if weights is None else torch.tensor(weights / weights.mean()).float()
        return cls(image, text, counts, torch.tensor(truth).float(), relative, main)

    @property
    def output_groups(self) -> tuple[slice, slice]:
        """The main outputs, and the auxiliary ones."""
        return slice(self.main), slice(self.main, None)

    def first_views(self) -> "Rows":
        """Keep each meme's most likely picture, with the first window of its caption."""
        first = self.counts.cumsum(0) - self.counts
        return replace(self, image=self.image[first], text=self.text[first], counts=torch.ones_like(self.counts))

    @torch.no_grad()
    def view_logits(self, head: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return torch.cat(list(map(head, self.image.split(_BATCH), self.text.split(_BATCH))))

    def highest(self, view_logits: Tensor) -> Tensor:
        """Reduce [views, outputs] to [memes, outputs] as the classifier does, by each meme's highest."""
        return torch.segment_reduce(view_logits, "max", lengths=self.counts)

    def served_logits(self, head: nn.Module) -> Tensor:
        return self.highest(self.view_logits(head.eval()))
