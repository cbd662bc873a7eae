"""Turning a meme into the towers' inputs. Training, the reference and the runtime all use this one path."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from hcedge.arrays import Pixels, Tokens
from hcedge.backends import Backend
from hcedge.bundle.index import Bundle, Variant
from hcedge.bundle.ocr import OcrSettings
from hcedge.bundle.settings import Preprocessing
from hcedge.errors import HcedgeError, InferenceError, InputError
from hcedge.inputs import images, ocr, resizing, tokens
from hcedge.inputs.images import ImageSource
from hcedge.inputs.limits import Limits
from hcedge.inputs.views import Box, find_views

OVERSAMPLING = 2  # Reduced decoding leaves at least this many pixels for each of the tower's, along each side.
_LEAST_OVERSAMPLING = 1.5  # If it leaves fewer for a picture inside the frame, the file is decoded again in full.


@dataclass(frozen=True)
class Views:
    """One meme as the towers see it. Each pair of a picture and a caption window is a view."""

    pixels: Pixels  # [pictures, size, size, 3]
    frame_numbers: list[int]
    """For each picture, the frame that it is from. One frame can give several pictures."""
    windows: list[Tokens]
    ocr_text: str | None = None
    caption: str = ""
    """The caption as it was given or read, before cleaning."""


@dataclass(frozen=True)
class Preprocessor:
    settings: Preprocessing
    tokenizer: Tokenizer
    limits: Limits = field(default_factory=Limits)
    threads: int | None = None
    """How many threads the full-precision OCR reader may use."""
    reduced_decoding: bool = False
    """Whether a large JPEG is decoded at no less than twice the tower's size, which changes its pixels a little."""
    fast_resize: bool = False
    """Whether frames are resized with SIMD instructions, which also changes their pixels a little."""
    backend: Backend | None = None
    """The backend that runs the bundle's OCR graphs."""
    bundled_ocr: OcrSettings | None = None
    """The settings of the bundle's OCR graphs. Without them, the full-precision reader reads captions."""
    ocr_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    ocr_scripts: tuple[ocr.ScriptModel, ...] = ()
    """The further recognisers of the full-precision reader."""

    @classmethod
    def for_variant(
        cls,
        folder: Path,
        bundle: Bundle,
        variant: Variant,
        backend: Backend | None,
        limits: Limits,
        threads: int | None,
    ) -> "Preprocessor":
        """Build the preprocessor that this variant passed the gate with."""
        return cls(
            bundle.preprocessing,
            bundle.load_tokenizer(folder),
            limits,
            threads,
            reduced_decoding=variant.reduced_decoding,
            fast_resize=variant.fast_resize,
            backend=backend,
            bundled_ocr=bundle.ocr,
            ocr_files={file.path: file.read(folder) for file in bundle.ocr_files},
        )

    def single_threaded(self) -> "Preprocessor":
        """Return a preprocessor whose OCR computes on the caller's thread alone."""
        return replace(self, threads=1, backend=self.backend and self.backend.single_threaded())

    def prepare(
        self,
        image: ImageSource,
        caption: str | None,
        *,
        on_windows: Callable[[list[Tokens]], object] = lambda _: None,
        on_pictures: Callable[[list[Pixels]], object] = lambda _: None,
    ) -> Views:
        """Decode the image once, and read the caption from it if that is None. An empty caption is not missing.

        The callbacks let a caller start one tower early. A given caption's windows go to `on_windows` before the image
        is decoded. Without a caption, each frame's pictures go to `on_pictures` before OCR reads that frame.
        """
        if caption is not None:
            on_windows(windows := self.windows(caption))
            numbers, pixels = self.frames(image, len(windows))
            return Views(pixels, numbers, windows, None, caption)
        pictures: list[tuple[int, Pixels]] = []

        def frames() -> Iterator[Image.Image]:
            for number, frame in images.frames(image, self.limits, keep_alpha=True):
                flat = images.flatten(frame)
                on_pictures(squashed := self._squash(flat, self._boxes(number, flat)))
                pictures.extend((number, picture) for picture in squashed)
                yield frame

        with _blamed_on_the_meme():
            caption = self._read(frames())
        windows = self.windows(caption)
        numbers, pixels = self._stack(pictures, len(windows))
        return Views(pixels, numbers, windows, caption, caption)

    def frames(self, image: ImageSource, windows: int = 1) -> tuple[list[int], Pixels]:
        """Return the frame number and the pixels of each picture to score."""
        size, pictures = self.settings.image_size, list[tuple[int, Pixels]]()
        enough = OVERSAMPLING * size if self.reduced_decoding else None
        with _blamed_on_the_meme():
            for number, frame in images.frames(image, self.limits, windows, enough):
                boxes = self._boxes(number, frame)
                smallest = min(min(box.width, box.height) for box in boxes)
                if enough and frame.info.get("reduced") and smallest < _LEAST_OVERSAMPLING * size:
                    return replace(self, reduced_decoding=False).frames(image, windows)
                pictures += [(number, picture) for picture in self._squash(frame, boxes)]
            return self._stack(pictures, windows)

    def read_caption(self, image: ImageSource) -> str:
        with _blamed_on_the_meme():
            return self._read(frame for _, frame in images.frames(image, self.limits, keep_alpha=True))

    def windows(self, caption: str) -> list[Tokens]:
        if not isinstance(caption, str):
            raise TypeError(f"a caption is a str, not {type(caption).__name__}")
        self.limits.check(caption_characters=len(caption))
        with _blamed_on_the_meme():
            return tokens.caption_windows(caption, self.tokenizer, self.settings)

    def _boxes(self, number: int, frame: Image.Image) -> list[Box]:
        """Choose the parts of a frame to score. An animation's later frames keep only the picture and the whole."""
        if not self.settings.find_views:
            return [Box(0, 0, *frame.size)]
        boxes = find_views(frame)
        return list(dict.fromkeys([boxes[0], max(boxes, key=lambda box: box.area)])) if number else boxes

    def _squash(self, frame: Image.Image, boxes: Sequence[Box]) -> list[Pixels]:
        parts = (frame if box == (0, 0, *frame.size) else frame.crop(box) for box in boxes)
        if first := self.settings.first_size:
            parts = (part.resize((first, first), Image.Resampling.BICUBIC) for part in parts)
        return [resizing.squash(part, self.settings.image_size, fast=self.fast_resize) for part in parts]

    def _stack(self, pictures: Sequence[tuple[int, Pixels]], windows: int) -> tuple[list[int], Pixels]:
        self.limits.check(views=len(pictures) * windows)
        return [number for number, _ in pictures], np.stack([picture for _, picture in pictures])

    def _read(self, frames: Iterable[Image.Image]) -> str:
        if self.bundled_ocr is None:
            return ocr.full_precision_reader(self.threads, self.ocr_scripts).read(frames, self.limits)
        if self.backend is None:
            raise InferenceError("the bundle's OCR graphs are not loaded in this process")
        return ocr.bundled_reader(self.backend, self.bundled_ocr, self.ocr_files.__getitem__).read(frames, self.limits)


@contextmanager
def _blamed_on_the_meme() -> Iterator[None]:
    """Make whatever one meme's preprocessing raises that meme's error, so that it cannot end a whole job.

    A `TypeError` for a wrong argument passes through, and so do hcedge's own errors, which say whose fault they are.
    """
    try:
        yield
    except (HcedgeError, TypeError):
        raise
    except MemoryError as error:
        raise InferenceError("this machine ran out of memory while preparing the meme") from error
    except Exception as error:
        raise InputError(f"cannot prepare the meme: {error}") from error
