"""Playing a GIF, or an animated PNG, WebP or AVIF. Each frame is drawn on the one before, so all are decoded."""

from collections.abc import Iterator

from PIL import Image

from hcedge.inputs.appearance import as_seen
from hcedge.inputs.budget import Budget, animation_cost
from hcedge.inputs.scenes import CLIP_MEGAPIXELS, THUMBNAIL, Shown

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # Viewers show only the first page of the others.
# Browsers show a frame that states a duration of at most 10 ms for 100 ms.
_IGNORED_MILLISECONDS, _DEFAULT_MILLISECONDS = 10, 100


def is_animation(image: Image.Image) -> bool:
    return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def play(image: Image.Image, budget: Budget, *, rewind: bool) -> Iterator[Shown]:
    """Yield every frame, having paid for all before the first. With `rewind`, leave `image` where it was."""
    position, start, paid = image.tell(), 0.0, 0.0
    count: int = image.n_frames  # type: ignore[attr-defined]
    budget.limits.check(decoded_frames=count)
    for number in range(count):
        image.seek(number)
        budget.limits.check_size(*image.size, in_clip=True)  # A GIF's later frames can enlarge it.
        if (cost := animation_cost(image)) > paid:
            budget.spend((cost - paid) * (count - number))
            paid = cost
        frame = as_seen(image, CLIP_MEGAPIXELS)
        stated = image.info.get("duration", 0)
        seconds = (stated if stated > _IGNORED_MILLISECONDS else _DEFAULT_MILLISECONDS) / 1000
        thumbnail = frame.resize(THUMBNAIL, Image.Resampling.BOX, reducing_gap=1)
        yield Shown(number, start, seconds, thumbnail, frame.copy)
        start += seconds
    if rewind:
        image.seek(position)
