"""Turning a meme into the towers' inputs. Training, the reference and the runtime all use this one path."""

import copy
from collections import deque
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
from hcedge.errors import HcedgeError, InferenceError, InputError, UnreadTextError
from hcedge.inputs import images, ocr, resizing, tokens
from hcedge.inputs.frame import Frame
from hcedge.inputs.images import ImageSource
from hcedge.inputs.limits import Limits
from hcedge.inputs.pictures import Box

OVERSAMPLING = 2  # Reduced decoding leaves at least this many pixels for each of the tower's, along each side.
_LEAST_OVERSAMPLING = 1.5  # If it leaves fewer for a picture inside the frame, the file is decoded again in full.


@dataclass(frozen=True)
class PreparedMeme:
    """One meme as the towers take it. The head scores each view, which is one picture with one caption window."""

    pixels: Pixels  # [pictures, size, size, 3]
    frame_numbers: list[int]
    """For each picture, the frame that it is from. One frame can give several pictures."""
    windows: list[Tokens]
    ocr_text: str | None = None
    caption: str = ""
    """The caption as it was given or read, before cleaning."""
    unread: UnreadTextError | None = None
    """Why OCR could not read the lettering. The caption is then empty, so only a flag can be believed."""
    skipped_scenes: int = 0
    """How many scenes of a clip were left out to keep within the limits."""
    source: ImageSource | None = field(default=None, repr=False, compare=False)
    """The image as the caller gave it. Only a meme that has been through a predictor's queue has this."""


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
        further_captions: Sequence[str] = (),
        *,
        on_windows: Callable[[list[Tokens]], object] = lambda _: None,
        on_pictures: Callable[[list[Pixels]], object] = lambda _: None,
    ) -> PreparedMeme:
        """Decode the image once, and read the caption from it if that is None. An empty caption is not missing.

        Each callback gets a tower's input as soon as it is ready: `on_windows` once, and `on_pictures` for each frame.
        A given caption is ready before the image is decoded, and a frame's pictures before OCR reads that frame.
        """
        further = [window for text in further_captions for window in self.windows(text)]
        if caption is not None:
            on_windows(windows := self.windows(caption) + further)
            numbers, pixels = self.frames(image, len(windows))
            on_pictures(list(pixels))
            return PreparedMeme(pixels, numbers, windows, None, caption)
        pictures: list[tuple[int, Pixels]] = []

        def frames() -> Iterator[Frame]:
            for frame in images.frames(image, self.limits):
                on_pictures(squashed := self._squash(frame, self._boxes(frame)))
                pictures.extend((frame.number, picture) for picture in squashed)
                yield frame

        unread, remaining = None, frames()
        with _blamed_on_the_meme():
            try:
                text = self._read(remaining)
            except UnreadTextError as error:
                text, unread = None, copy.copy(error)  # The original's traceback holds the decoded frames.
                deque(remaining, maxlen=0)
        on_windows(windows := self.windows(text or "") + further)
        numbers, pixels = self._stack(pictures, len(windows))
        return PreparedMeme(pixels, numbers, windows, text, text or "", unread)

    def frames(self, image: ImageSource, windows: int = 1) -> tuple[list[int], Pixels]:
        """Return the frame number and the pixels of each picture to score."""
        size, pictures = self.settings.image_size, list[tuple[int, Pixels]]()
        enough = OVERSAMPLING * size if self.reduced_decoding else None
        with _blamed_on_the_meme():
            for frame in images.frames(image, self.limits, windows, enough):
                boxes = self._boxes(frame)
                smallest = min(min(box.width, box.height) for box in boxes)
                if enough and frame.image.info.get("reduced") and smallest < _LEAST_OVERSAMPLING * size:
                    return replace(self, reduced_decoding=False).frames(image, windows)
                pictures += [(frame.number, picture) for picture in self._squash(frame, boxes)]
            return self._stack(pictures, windows)

    def read_caption(self, image: ImageSource) -> str:
        with _blamed_on_the_meme():
            return self._read(images.frames(image, self.limits))

    def windows(self, caption: str) -> list[Tokens]:
        if not isinstance(caption, str):
            raise TypeError(f"a caption is a str, not {type(caption).__name__}")
        self.limits.check(caption_characters=len(caption))
        with _blamed_on_the_meme():
            return tokens.caption_windows(caption, self.tokenizer, self.settings)

    def _boxes(self, frame: Frame) -> list[Box]:
        """Choose the parts of a frame to score. An animation's later frames keep only the picture and the whole."""
        if not self.settings.find_views:
            return [Box(0, 0, *frame.flat.size)]
        boxes = frame.pictures
        return list(dict.fromkeys([boxes[0], max(boxes, key=lambda box: box.area)])) if frame.number else boxes

    def _squash(self, frame: Frame, boxes: Sequence[Box]) -> list[Pixels]:
        parts = (frame.flat if box == (0, 0, *frame.flat.size) else frame.flat.crop(box) for box in boxes)
        if first := self.settings.first_size:
            parts = (part.resize((first, first), Image.Resampling.BICUBIC) for part in parts)
        return [resizing.squash(part, self.settings.image_size, fast=self.fast_resize) for part in parts]

    def _stack(self, pictures: Sequence[tuple[int, Pixels]], windows: int) -> tuple[list[int], Pixels]:
        self.limits.check(views=len(pictures) * windows)
        return [number for number, _ in pictures], np.stack([picture for _, picture in pictures])

    def _read(self, frames: Iterable[Frame]) -> str:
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
