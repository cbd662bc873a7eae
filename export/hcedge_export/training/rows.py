"""Labelled features in the form that the head is fitted to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hcedge.arrays import Flags, Floats
from hcedge.inference.towers import Features, pair_views

CAPTION_DROPOUT = 0.3
"""The share of the default recipe's loss that is taken with the empty caption, so that a picture alone gets a
calibrated score. In cross-validation, shares from 0.1 to 0.5 cost nothing with captions."""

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
    no_caption: Tensor | None = None
    """The text tower's features [width] of the empty caption, with which a meme with unread text is scored."""

    @classmethod
    def of(cls, memes: Sequence[Features], truth: Floats, main: int = 1, weights: Floats | None = None) -> "Rows":
        image, text, counts = map(torch.tensor, pair_views(memes))
        relative = torch.ones(len(memes)) if weights is None else torch.tensor(weights / weights.mean()).float()
        return cls(image, text, counts, torch.tensor(truth).float(), relative, main)

    @property
    def output_groups(self) -> tuple[slice, slice]:
        """The main outputs, and the auxiliary ones."""
        return slice(self.main), slice(self.main, None)

    @property
    def main_truth(self) -> Flags:
        return self.truth[:, : self.main].bool().numpy()

    def without_captions(self) -> "Rows":
        return self if self.no_caption is None else replace(self, text=self.no_caption.expand_as(self.text))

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

    def main_scores(self, head: nn.Module) -> Floats:
        return self.served_logits(head)[:, : self.main].sigmoid().numpy()
