"""A model's outputs, and what it says about one meme."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from hcedge.errors import InputError

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Output(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One output of the head. A score at or above the threshold flags the meme."""

    name: str
    threshold: Fraction = 0.5
    auxiliary: bool = False
    """A fine-grained detail, which has no say in the meme's `score` and `label`. Auxiliary outputs come last."""


HATEFUL = Output("hateful")


def main_outputs(outputs: Iterable[Output]) -> tuple[Output, ...]:
    """One for a binary model, and several for a multi-label one."""
    return tuple(output for output in outputs if not output.auxiliary)


@dataclass(frozen=True)
class Verdict:
    score: float
    label: int
    scores: dict[str, float]
    labels: dict[str, int]
    views: int
    frame: int
    window: int
    text: str | None


@dataclass(frozen=True, repr=False)
class Prediction:
    """One meme's result. If `error` is set, every other attribute raises, so a failure never reads as benign."""

    _outcome: Verdict | str

    @property
    def error(self) -> str | None:
        return self._outcome if isinstance(self._outcome, str) else None

    @property
    def score(self) -> float:
        """From 0 to 1, where 1 is hateful: the highest over the meme's views, and over a model's labels."""
        return self._verdict.score

    @property
    def label(self) -> int:
        """1 if the meme is flagged, else 0."""
        return self._verdict.label

    @property
    def scores(self) -> dict[str, float]:
        """Every output's score, by name."""
        return self._verdict.scores

    @property
    def labels(self) -> dict[str, int]:
        """Every output's decision, by name."""
        return self._verdict.labels

    @property
    def views(self) -> int:
        """How many pairs of a frame and a caption window were scored."""
        return self._verdict.views

    @property
    def frame(self) -> int:
        """The frame that gave the score, counted from 0."""
        return self._verdict.frame

    @property
    def window(self) -> int:
        """The caption window that gave the score, counted from 0."""
        return self._verdict.window

    @property
    def text(self) -> str | None:
        """The caption that OCR read, or None if the caption was given."""
        return self._verdict.text

    def to_dict(self) -> dict[str, Any]:
        """The result as `hcedge predict` writes it."""
        if self.error is not None:
            return {"error": self.error}
        named = ("scores", "labels") if len(self.scores) > 1 else ()
        fields = {name: getattr(self, name) for name in ("score", "label", *named, "views", "frame", "window", "text")}
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def _verdict(self) -> Verdict:
        if isinstance(self._outcome, str):
            raise InputError(f"this meme was not scored: {self._outcome}")
        return self._outcome

    def __repr__(self) -> str:
        return f"Prediction({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"
