"""Choosing a threshold on labelled memes."""

from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.errors import HcedgeError
from hcedge.evaluation.metrics import sweep


@dataclass(frozen=True)
class OperatingPoint:
    """A fixed threshold, the best F1, the best recall at a precision, or the best recall at a false-positive rate."""

    kind: str
    value: float = 0

    @classmethod
    def parse(cls, text: str | float) -> "OperatingPoint":
        if text == "f1":
            return cls("f1")
        kind, _, number = str(text).rpartition("=")
        try:
            if kind in ("", "precision", "fpr") and 0 <= float(number) <= 1:
                return cls(kind or "fixed", float(number))
        except ValueError:
            pass
        raise HcedgeError(f"the threshold {text!r} is none of X, f1, precision=X and fpr=X, with X from 0 to 1")

    def choose(self, truth: Flags, scores: Floats) -> float:
        """A multi-label model's labels are pooled and share the threshold: most have too few memes of their own."""
        if self.kind == "fixed":
            return self.value
        if truth.all() or not truth.any():
            raise HcedgeError(f"choosing a threshold by {self.kind} needs memes of both classes")
        levels, hits, flagged = sweep(truth.ravel(), scores.ravel().astype(float))
        if self.kind == "f1":
            merit = 2 * hits / (flagged + hits[-1])
        elif self.kind == "precision":
            merit = hits * (hits / flagged >= self.value)
        else:
            merit = hits * ((flagged - hits) / np.sum(~truth) <= self.value)
        if not merit.any():
            raise HcedgeError(f"no threshold flags a hateful meme at {self.kind}={self.value:g} on these memes")
        best = int(merit.argmax())
        return float(levels[best : best + 2].mean())  # midway to the next score, clear of any rounding
