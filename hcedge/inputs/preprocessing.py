"""Turning a meme into the towers' inputs. Training, the reference and the runtime all use this one path."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from hcedge.arrays import Pixels, Tokens
from hcedge.backends import Backend
from hcedge.bundle.index import Bundle, Variant
from hcedge.bundle.ocr import OcrSettings
from hcedge.bundle.settings import Preprocessing
from hcedge.errors import InferenceError, UnreadTextError
from hcedge.inputs import captions, images, ocr, tokens
from hcedge.inputs.budget import WINDOW_COST, Budget
from hcedge.inputs.frame import Frame
from hcedge.inputs.images import ImageSource, blame
from hcedge.inputs.limits import Limits
from hcedge.inputs.pictures import PICTURES_VERSION
from hcedge.inputs.scenes import Clip

RULES_VERSION = f"{images.DECODING_VERSION}.{PICTURES_VERSION}.{captions.CAPTIONS_VERSION}.{ocr.OCR_VERSION}"
"""Changes whenever a release would give the towers other inputs for the same upload."""

OVERSAMPLING = 2  # Reduced decoding leaves at least this many pixels for each of the tower's, along each side.
_LEAST_OVERSAMPLING = 1.5  # If it leaves fewer for a picture inside the frame, the file is decoded again in full.
# So many windows cost the budget nothing. A given caption also has the time that OCR would have taken.
_FREE_WINDOWS, _FREE_WINDOWS_WITHOUT_OCR = 16, 150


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
    further_captions: tuple[str, ...] = ()
    """Other text that came with the meme, such as a post's title. Its windows follow the caption's."""
    source: ImageSource | None = field(default=None, repr=False, compare=False)
    """The image as the caller gave it. Only a meme that has been through a predictor's queue has this."""

    @property
    def first_view(self) -> tuple[Pixels, Tokens]:
        """The likeliest picture and the caption's first window, which stand for the meme where one view must."""
        return self.pixels[0], self.windows[0]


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
        if bundle.ocr:
            ocr.check_programs(bundle.ocr)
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
        A given caption is ready before the image is decoded, and the pictures before OCR reads them.
        """
        budget = Budget(self.limits)
        further = [window for text in further_captions for window in self.windows(text)]

        def start_windows(text: str, free: int, pictures: int) -> list[Tokens]:
            windows = self.windows(text) + further
            self.limits.check(views=pictures * len(windows))
            budget.spend(WINDOW_COST * max(len(windows) - free, 0))
            on_windows(windows)
            return windows

        windows = [] if caption is None else start_windows(caption, _FREE_WINDOWS_WITHOUT_OCR, 1)
        clip = self._decode(image, budget, reduced=self.reduced_decoding and caption is not None)
        with blame("prepare the meme"):
            parts = [(frame, frame.squashed(self.settings, fast=self.fast_resize)) for frame in clip.scored]
        shown = [frame for frame, pictures in parts for _ in pictures]
        self.limits.check(views=len(shown) * len(windows))
        for _, pictures in parts:
            on_pictures(pictures)
        text, unread = None, None
        if caption is None:
            try:
                text = self._read(clip.frames)
            except UnreadTextError as error:
                unread = copy.copy(error)  # The original's traceback holds the decoded frames.
            windows = start_windows(text or "", _FREE_WINDOWS, len(shown))
        return PreparedMeme(
            np.stack([picture for _, pictures in parts for picture in pictures]),
            [frame.number for frame in shown],
            windows,
            text,
            caption or text or "",
            unread,
            clip.skipped_scenes,
            tuple(further_captions),
        )

    def read_caption(self, image: ImageSource) -> str:
        return self._read(self._decode(image, Budget(self.limits), reduced=False).frames)

    def windows(self, caption: str) -> list[Tokens]:
        if not isinstance(caption, str):
            raise TypeError(f"a caption is a str, not {type(caption).__name__}")
        self.limits.check(caption_characters=len(caption))
        with blame("read the caption"):
            return tokens.caption_windows(caption, self.tokenizer, self.settings)

    def _decode(self, image: ImageSource, budget: Budget, *, reduced: bool) -> Clip:
        size = self.settings.image_size
        clip = images.decode(image, budget, OVERSAMPLING * size if reduced else None)
        with blame("prepare the meme"):
            boxes = [box for frame in clip.frames if frame.reduced for box in frame.boxes(self.settings)]
        if any(min(box.width, box.height) < _LEAST_OVERSAMPLING * size for box in boxes):
            return images.decode(image, Budget(self.limits))  # The caption is given, so OCR's time is spare.
        return clip

    @blame("read the caption")
    def _read(self, frames: Sequence[Frame]) -> str:
        if self.bundled_ocr is None:
            return ocr.full_precision_reader(self.threads, self.ocr_scripts).read(frames, self.limits)
        if self.backend is None:
            raise InferenceError("the bundle's OCR graphs are not loaded in this process")
        return ocr.bundled_reader(self.backend, self.bundled_ocr, self.ocr_files.__getitem__).read(frames, self.limits)
