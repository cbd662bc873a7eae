"""What a model says about one meme. The JSON, CSV, Parquet and OpenAPI forms all derive from `Prediction`."""

import copy
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Annotated, Any

from msgspec import Meta

from hcedge.errors import HcedgeError, InputError, UnreadTextError

FAILURE_FIELDS = {"error": str, "code": str, "picture_score": float}
"""What is written for a meme that was not scored."""

_PER_OUTPUT = {"per_output": True}


@dataclass(frozen=True)
class Match:
    """The remembered meme whose decision set the label."""

    id: Annotated[str, Meta(description="The id that the meme was remembered under.")]
    label: Annotated[int, Meta(ge=0, le=1, description="1 if it was blocked, and 0 if it was allowed.")]
    similarity: Annotated[float, Meta(ge=-1, le=1, description="The cosine between the two pictures' features.")]


@dataclass(frozen=True, repr=False)
class Prediction:
    """One meme's result. If `error` is set, every field raises, so a failure never reads as benign."""

    score: Annotated[float, Meta(ge=0, le=1, description="The highest over all views and labels. 1 is hateful.")]
    label: Annotated[int, Meta(ge=0, le=1, description="1 if the meme is flagged, and otherwise 0.")]
    scores: Annotated[dict[str, float], Meta(description="Each output's score.")] = field(metadata=_PER_OUTPUT)
    labels: Annotated[dict[str, int], Meta(description="Each output's decision.")] = field(metadata=_PER_OUTPUT)
    views: Annotated[int, Meta(description="How many pairs of a frame and a caption window were scored.")]
    frame: Annotated[int, Meta(description="The frame that gave the score, counted from 0.")]
    window: Annotated[int, Meta(description="The caption window that gave the score, counted from 0.")]
    text: Annotated[str | None, Meta(description="The caption that OCR read, if none was given.")]
    match: Annotated[Match | None, Meta(description="The known meme that set the label, if there is one.")]
    model: Annotated[str, Meta(description="The identity of the weights, graphs, thresholds and settings.")]
    unread: Annotated[bool | None, Meta(description="True if OCR could not read the text of a flagged meme.")] = None
    skipped_scenes: Annotated[int | None, Meta(description="How many of a clip's scenes were left out, if any.")] = None

    @property
    def error(self) -> str | None:
        """Why the meme failed, or None if it was scored."""
        return None

    @property
    def code(self) -> str | None:
        """A stable name for the kind of failure, or None if the meme was scored."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `hcedge predict` writes it."""
        values = {name: value for name in field_names(len(self.scores)) if (value := getattr(self, name)) is not None}
        return values if self.match is None else values | {"match": asdict(self.match)}

    def __repr__(self) -> str:
        return f"Prediction({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


class FailedPrediction(Prediction):
    """The result for a meme that was not scored. The type of `cause` says whose fault that is."""

    def __init__(self, cause: HcedgeError) -> None:
        self.cause = copy.copy(cause)  # The original's traceback would keep the decoded image in memory.

    @property
    def error(self) -> str:
        return str(self.cause)

    @property
    def code(self) -> str:
        return self.cause.code

    @property
    def picture_score(self) -> float | None:
        """The score of the picture alone if the text is unread, by which a queue for review can be sorted."""
        return self.cause.picture_score if isinstance(self.cause, UnreadTextError) else None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name in FAILURE_FIELDS if (value := getattr(self, name)) is not None}

    def __getattribute__(self, name: str) -> Any:
        if name in Prediction.__dataclass_fields__:
            raise InputError(f"this meme was not scored: {self.error}", code=self.code)
        return super().__getattribute__(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prediction) and other.error == self.error


@cache
def field_names(outputs: int) -> tuple[str, ...]:
    """Return the fields that are written for a model with this many outputs."""
    return tuple(
        name
        for name, declared in Prediction.__dataclass_fields__.items()
        if outputs > 1 or declared.metadata != _PER_OUTPUT
    )


def unless_failed(prediction: Prediction) -> Prediction:
    """Return the prediction, or raise the cause of its failure."""
    if isinstance(prediction, FailedPrediction):
        raise prediction.cause
    return prediction
