"""Bounds on the work that one meme can cause."""

from dataclasses import dataclass, fields

from hcedge.errors import InputError


@dataclass(frozen=True)
class Limits:
    """A meme past one of these is refused. Only `frames` is no refusal: a longer animation is sampled."""

    file_megabytes: float = 64
    megapixels: float = 100
    caption_characters: int = 5000
    frames: int = 8
    """Frames of an animation that are scored."""
    decoded_frames: int = 1000
    """Frames that an animation may have: reaching a frame means decoding all before it."""
    decoded_megapixels: float = 500
    """Pixels of all of an animation's frames together."""
    views: int = 256
    """LabelledScores frames times caption windows."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) > 0:
                raise ValueError(f"the limit {field.name} must be above 0")

    def check(self, **amounts: float) -> None:
        """Refuse the meme if one of `amounts` is past the limit of the same name."""
        for name, amount in amounts.items():
            if amount > (limit := getattr(self, name)):
                what = name.replace("_", " ")
                raise InputError(
                    f"{amount:.10g} {what} is past the limit of {limit:g} (raise the limit {name} to allow it)"
                )
