"""The settings that belong to a model: what it expects of its inputs, and what its outputs mean."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Output(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One output of the head. A score at or above the threshold flags the meme."""

    name: str
    threshold: Fraction = 0.5
    auxiliary: bool = False
    """Whether this is a fine-grained detail that does not affect `score` and `label`. Such outputs come last."""
    prevalence: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    """The share of hateful uploads in the traffic that the threshold is meant for. It changes no score or decision."""


HATEFUL = Output("hateful")


def main_outputs(outputs: Iterable[Output]) -> tuple[Output, ...]:
    """Return the outputs that decide the label. A binary model has one, and a multi-label model has several."""
    return tuple(output for output in outputs if not output.auxiliary)


def with_prevalence(outputs: Iterable[Output], prevalence: float | None) -> tuple[Output, ...]:
    """Return the outputs with the prevalence set on the main ones. None changes nothing."""
    return tuple(
        output if output.auxiliary or prevalence is None else msgspec.structs.replace(output, prevalence=prevalence)
        for output in outputs
    )


LongCaptions = Literal["windows", "truncate"]


class Tokenization(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a backbone frames a caption's tokens. The defaults are CLIP's."""

    start: int | None = 49406
    end: int = 49407
    padding: int | None = None
    """The id that fills every window to the full context, for a text tower that is not causal."""
    strip_punctuation: bool = False


class Preprocessing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a model expects of its inputs."""

    image_size: int
    context_length: int
    long_captions: LongCaptions = "windows"
    repair_captions: bool = True
    unescape_html: bool = True
    """Whether HTML entities in a caption are decoded, as open_clip does and upstream Hate-CLIPper does not."""
    first_size: int | None = None
    """The square that upstream Hate-CLIPper resizes an image to before CLIP's own resize, if the two differ."""
    tokenization: Tokenization = Tokenization()
    find_views: bool = False
    """Whether to trim plain margins, find the picture inside a screenshot, and cut a long strip into panels."""
