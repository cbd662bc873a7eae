"""Preparing memes in child processes, which the main process's GIL does not hold back.

Each child is a new interpreter. Unlike those of `multiprocessing`, it never imports the user's script, and it is never
a fork of a process that holds threads or a CUDA context. It ends when its connection closes.
"""

import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe

from hcedge.backends import CLOSED, Batch
from hcedge.errors import DeviceError, InferenceError
from hcedge.inference.memes import Meme, Pair, Prepared, detach
from hcedge.inference.pipeline import child
from hcedge.inference.pipeline.slots import Slots
from hcedge.inference.prediction import FailedPrediction
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {child.__name__} import serve; serve(int(sys.argv[1]))"
ENVIRONMENT = {
    # There is one decoder for each core, so no library needs threads of its own.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc keeps a freed image's memory for the next one, so that the kernel need not clear new pages for each.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

Answer = Prepared | Exception
"""A meme's views, its failure, or the exception that `predict` would raise for it."""
_Placed = tuple[Pair, int | None]  # A detached pair, and its slot.


class Decoders:
    """A pool of decoder processes, which grows to one for each thread that calls `prepare` at the same time."""

    def __init__(self, preprocessor: Preprocessor, slots: int = 0) -> None:
        self._preprocessor = preprocessor
        self._slots = Slots(slots, preprocessor.settings.image_size)
        self._slot_of: dict[int, int | None] = {}  # The keys are the ids of the views that have not been released.
        self._started: weakref.WeakSet[_Decoder] = weakref.WeakSet()
        self._idle: list[_Decoder] = []
        self._closed = False

    def prepare(self, memes: Sequence[Meme]) -> list[Answer]:
        """Prepare the memes. If the pool has slots, their pixels are valid until they are released."""
        detached = [self._detach(meme) for meme in memes]
        pairs = [meme for meme in detached if isinstance(meme, tuple)]
        answers = iter(self._prepare_in_slots(pairs) if pairs else ())
        return [next(answers) if isinstance(meme, tuple) else meme for meme in detached]

    def release(self, views: PreparedMeme) -> None:
        self._slots.give_back(self._slot_of.pop(id(views), None))

    def warm_up(self, count: int) -> None:
        """Start this many decoders side by side, and wait until they are ready."""
        started = [self._start() for _ in range(count - len(self._started))]
        for decoder in started:
            decoder.wait_until_ready()
        self._idle += started

    def close(self) -> None:
        self._closed, self._idle, started = True, [], list(self._started)
        for decoder in started:
            decoder.stop()

    def _detach(self, meme: Meme) -> Meme | Exception:
        try:
            return detach(self._preprocessor, meme)
        except Exception as error:  # One caller's wrong argument is that caller's alone.
            return error

    def _prepare_in_slots(self, pairs: Sequence[Pair]) -> list[Answer]:
        slots = [self._slots.take() for _ in pairs]
        try:
            answers = self._prepare_or_retry(list(zip(pairs, slots, strict=True)))
            for row, answer in enumerate(answers):
                if isinstance(answer, PreparedMeme) and slots[row] is not None:
                    self._slot_of[id(answer)], slots[row] = slots[row], None
            return answers
        finally:
            for slot in slots:
                self._slots.give_back(slot)

    def _prepare_or_retry(self, tasks: Sequence[_Placed], *, last_try: bool = False) -> list[Answer]:
        """If a decoder dies, each of its memes gets another try alone, so that only one that kills it fails."""
        decoder = self._take()
        try:
            answers = decoder.prepare(tasks)
        except _DiedError as error:
            if self._closed:
                raise ValueError(CLOSED) from None
            if last_try:
                return [FailedPrediction(InferenceError(*error.args))]
            return [self._prepare_or_retry([task], last_try=True)[0] for task in tasks]
        self._idle.append(decoder)
        return answers

    def _take(self) -> "_Decoder":
        try:
            while not (decoder := self._idle.pop()).is_alive():
                pass
        except IndexError:
            decoder = self._start()
        return decoder

    def _start(self) -> "_Decoder":
        self._started.add(decoder := _Decoder(self._preprocessor, self._slots))
        if self._closed:
            decoder.stop()
            raise ValueError(CLOSED)
        return decoder


class _DiedError(InferenceError):
    """A decoder process ended while it held memes."""


class _Decoder:
    """One child process, for one thread at a time. `child` describes what the two say to each other."""

    def __init__(self, preprocessor: Preprocessor, slots: Slots) -> None:
        self._preprocessor, self._slots, self._ready = preprocessor, slots, False
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-W", "ignore", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[number for number in (theirs.fileno(), slots.descriptor) if number is not None],
                env=os.environ | ENVIRONMENT,
                start_new_session=True,  # Ctrl-C and a server's signals are for the main process alone.
            )
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid())

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        try:
            self._connection.send(child.setup(self._preprocessor, self._slots))
            self._ready = self._connection.recv()
        except (EOFError, OSError) as error:
            if self._process.wait() < 0:
                raise self._died() from error
            raise DeviceError(f"{sys.executable} could not start as a decoder process. It printed why") from error

    def prepare(self, tasks: Sequence[_Placed]) -> list[Answer]:
        self.wait_until_ready()
        try:
            self._connection.send([self._task(*placed) for placed in tasks])
            while not isinstance(answers := self._connection.recv(), list):
                self._connection.send(self._run_graphs(answers))
        except (EOFError, OSError) as error:
            raise self._died() from error
        for row, (answer, (_, slot)) in enumerate(zip(answers, tasks, strict=True)):
            if isinstance(answer, dict):
                answer["pixels"] = self._slots.pixels[slot, : answer["pixels"]]
                answers[row] = PreparedMeme(**answer)
        return answers

    def _task(self, pair: Pair, slot: int | None) -> child.Task:
        """A file that fits goes through its meme's slot, which saves two copies of it."""
        image, caption = pair
        if slot is not None and isinstance(image, bytes) and self._slots.write(slot, image):
            return len(image), caption, slot
        return image, caption, slot

    def _run_graphs(self, batches: Mapping[str, Batch]) -> Mapping[str, Batch] | Exception:
        assert self._preprocessor.backend is not None
        try:
            return self._preprocessor.backend.run(batches)
        except Exception as error:
            return error

    def _died(self) -> _DiedError:
        self.stop()
        return _DiedError(
            f"the process that was decoding this meme ended with status {self._process.wait()}. "
            "It may have crashed on the image, or run out of memory"
        )


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        process.kill()
        process.wait()
