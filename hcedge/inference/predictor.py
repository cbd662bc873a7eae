"""From memes to predictions, on any backend."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, TypeVar

from hcedge.backends import CLOSED, Backend
from hcedge.bundle.settings import Output
from hcedge.host.forks import PerProcess
from hcedge.inference.decisions import Decider, identity, with_threshold
from hcedge.inference.memes import Pair as Pair
from hcedge.inference.memes import Upload, detach, sample_pairs
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.inference.stages import BATCH_SIZE as BATCH_SIZE
from hcedge.inference.stages import Inference as Inference
from hcedge.inference.stages import Stages, capacity
from hcedge.inputs.images import ImageSource
from hcedge.inputs.preprocessing import Preprocessor

if TYPE_CHECKING:
    from hcedge.inference.known import KnownMemes

_Predictor = TypeVar("_Predictor", bound="Predictor")

_BYTES_AHEAD_PER_CORE = 32_000_000


class Predictor:
    """Preprocessing, a backend and thresholds. A bundle's `Classifier` and the PyTorch reference are both one."""

    def __init__(
        self,
        variant: str,
        preprocessor: Preprocessor,
        backend: Backend,
        outputs: Sequence[Output],
        fingerprint: str = "",
        known: "KnownMemes | None" = None,
        trained_on: str = "",
    ) -> None:
        self.variant = variant
        self.preprocessor = preprocessor
        self.outputs = tuple(outputs)
        self.identity = identity(fingerprint, variant, outputs, preprocessor.settings)
        self.decider = Decider(outputs, self.identity, known)
        self.trained_on = trained_on
        """The short hashes of the training images, between spaces. A classifier's are in its bundle."""
        self._backend, self._fingerprint, self._known, self._closed = backend, fingerprint, known, False
        this = weakref.proxy(self)
        self._stages = PerProcess(lambda: Stages(this.preprocessor, backend, this.decider))

    @property
    def backend(self) -> Backend:
        if self._closed:
            raise ValueError(CLOSED)
        return self._backend

    @property
    def capacity(self) -> int:
        """How many submitted memes it takes to keep every core and the device busy."""
        return capacity(self.backend)

    def submit(
        self, image: ImageSource, caption: str | None = None, further_captions: Sequence[str] = ()
    ) -> Future[Inference]:
        """Queue one meme, and return at once. It starts as soon as a core is free.

        The image must not change until the future is done. The queue has no bound: see `capacity`.
        """
        if self._closed:
            raise ValueError(CLOSED)
        if isinstance(further_captions, str):
            raise TypeError("further_captions is a list of texts, not one str")
        return self._stages.get().submit(Upload(image, caption, tuple(further_captions)))

    def predict(
        self, image: ImageSource, caption: str | None = None, further_captions: Sequence[str] = ()
    ) -> Prediction:
        """Score one meme, or raise `InputError`.

        Args:
            image: A path, bytes, a PIL image or a uint8 RGB array.
            caption: The meme's own lettering. If it is None, OCR reads it from the image.
            further_captions: Other texts, such as a post's title. Each is scored with the picture too.
        """
        return unless_failed(self.submit(image, caption, further_captions).result().prediction)

    def predict_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Prediction]:
        """Score (image, caption) pairs lazily and in order. A bad meme gives a result whose `error` is set.

        On a CPU, twice `batch_size` pairs are read ahead for each core. If `pairs` raises, the results before that
        come out first.
        """
        return (inference.prediction for inference in self.infer_many(pairs, batch_size=batch_size))

    def infer_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Inference]:
        """Do as `predict_many`, and give what is behind each prediction too."""
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        cores = self.backend.workers
        most = self.capacity if self.backend.max_batch else 2 * cores * batch_size
        window: deque[tuple[Future[Inference], int]] = deque()
        held = 0
        try:
            for future, size in self._submit_each(pairs):
                window.append((future, size))
                held += size
                while window and (len(window) >= most or held > cores * _BYTES_AHEAD_PER_CORE or window[0][0].done()):
                    held -= window[0][1]
                    yield window.popleft()[0].result()
            while window:
                yield window.popleft()[0].result()
        finally:
            for future, _ in window:
                future.cancel()

    def with_threshold(self, threshold: float) -> "Predictor":
        """Return a predictor with another threshold. It shares this one's backend, so close only this one."""
        outputs = with_threshold(self.outputs, threshold)
        return Predictor(self.variant, self.preprocessor, self.backend, outputs, self._fingerprint, self._known)

    def known_digest(self) -> str:
        """Return the digest of the known memes that override the model, or "" if there is no file of them."""
        return "" if self._known is None else self._known.digest()

    def warm_up(self) -> None:
        """Load and start whatever the first calls would otherwise wait for."""
        self._stages.get().warm_up()
        for pair in sample_pairs():
            self.submit(*pair).result()

    def close(self) -> None:
        """Refuse new calls, and free the model's memory as soon as the memes that have started are finished."""
        self._closed = True
        self._stages.get().close()

    def __enter__(self: _Predictor) -> _Predictor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit_each(self, pairs: Iterable[Pair]) -> Iterator[tuple[Future[Inference], int]]:
        """Yield each pair's future and the bytes that it holds. What `pairs` raises becomes the last future."""
        try:
            for image, caption in pairs:
                copy, size = detach(image, self.preprocessor.limits) or (None, 0)
                future = self.submit(image if copy is None else copy, caption)
                if copy is None:
                    wait([future])
                yield future, size
        except Exception as error:
            future = Future()
            future.set_exception(error)
            yield future, 0
