"""The one path from a meme to tower inputs. Training, the reference and the runtime all take it."""

from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer

from hcedge.arrays import Pixels, Tokens
from hcedge.bundle.settings import Preprocessing
from hcedge.inputs import captions, images, ocr, resizing, tokens
from hcedge.inputs.images import ImageSource
from hcedge.inputs.limits import Limits


@dataclass(frozen=True)
class Views:
    """One meme as the towers see it. Each pair of a frame and a window is a view."""

    pixels: Pixels  # [frames, size, size, 3]
    frame_numbers: list[int]
    windows: list[Tokens]
    ocr_text: str | None = None


@dataclass(frozen=True)
class Preprocessor:
    settings: Preprocessing
    tokenizer: Tokenizer
    limits: Limits = field(default_factory=Limits)
    threads: int | None = None
    """For OCR."""
    reduced_decoding: bool = False
    """Decode a large JPEG at no less than twice the tower's size. That changes pixels a little."""

    def prepare(self, image: ImageSource, caption: str | None) -> Views:
        """A caption of None is missing, and is read from the image. An empty one is a caption like any other."""
        ocr_text = None
        if caption is None:
            caption = ocr_text = self.read_caption(image)
        windows = self.windows(caption)
        numbers, pixels = self.frames(image, len(windows))
        return Views(pixels, numbers, windows, ocr_text)

    def frames(self, image: ImageSource, windows: int = 1) -> tuple[list[int], Pixels]:
        """The numbers and pixels of the frames to score."""
        size = self.settings.image_size
        frames = images.frames(image, self.limits, windows, 2 * size if self.reduced_decoding else None)
        squashed = {number: resizing.squash(frame, size) for number, frame in frames}
        return list(squashed), np.stack(list(squashed.values()))

    def read_caption(self, image: ImageSource) -> str:
        return ocr.read_caption((frame for _, frame in images.frames(image, self.limits)), self.threads)

    def windows(self, caption: str) -> list[Tokens]:
        if not isinstance(caption, str):
            raise TypeError(f"a caption is a str, not {type(caption).__name__}")
        self.limits.check(caption_characters=len(caption))
        cleaned = captions.clean(caption, repair=self.settings.repair_captions)
        windows = tokens.windows(cleaned, self.tokenizer, self.settings.context_length)
        return windows[:1] if self.settings.long_captions == "truncate" else windows
