"""Preparing memes for a GPU in child processes. Threads alone would leave it waiting for Python's GIL.

Each child is a new interpreter. Unlike those of `multiprocessing`, it never imports the user's script, and it is never
a fork of a process that holds threads or a CUDA context. It first gets a preprocessor, and answers True. After that,
it answers each list of uploads with a list of results. In between it may send batches for OCR's graphs, which the main
process runs. It ends when its connection closes.
"""

import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import NoneType

import numpy as np
from PIL import Image

from hcedge.backends import Backend, Batch, PaddedBatch
from hcedge.bundle.graphs import Signature
from hcedge.errors import DeviceError, InferenceError
from hcedge.inference.memes import Prepared, Upload, prepare
from hcedge.inference.prediction import FailedPrediction
from hcedge.inputs.preprocessing import Preprocessor

CAN_START = os.name == "posix"  # On Windows, a child could not inherit its connection.

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
ENVIRONMENT = {
    # There is one decoder for each core, so no library needs threads of its own.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc keeps a freed image's memory for the next one, so that the kernel need not clear new pages for each.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Decoders:
    """A decoder process for each core. Each starts when there is first work for it."""

    def __init__(self, preprocessor: Preprocessor, backend: Backend) -> None:
        self._preprocessor = preprocessor
        self._all = [_Decoder(preprocessor, backend) for _ in range(backend.workers)]
        self._idle = self._all[:]

    def prepare(self, uploads: Sequence[Upload]) -> list[Prepared]:
        """Prepare the uploads in one child. At most as many threads as there are children may call this at once."""
        decoder = self._idle.pop()
        try:
            answers = iter(decoder.prepare(list(filter(_is_plain, uploads))))
        except Exception as error:
            return [error] * len(uploads)
        finally:
            self._idle.append(decoder)
        return [next(answers) if _is_plain(upload) else prepare(self._preprocessor, upload) for upload in uploads]

    def warm_up(self) -> None:
        with ThreadPoolExecutor(len(self._all)) as pool:
            list(pool.map(_Decoder.connect, self._all))

    def close(self) -> None:
        for decoder in self._all:
            decoder.stop()


def _is_plain(upload: Upload) -> bool:
    """Tell whether the upload is sure to be the same after pickling."""
    image, caption, further = upload
    return type(image) in (bytes, np.ndarray) and all(type(text) in (str, NoneType) for text in (caption, *further))


class _Decoder:
    """One child process, for one thread at a time. It starts on first use, and again after it has died."""

    def __init__(self, preprocessor: Preprocessor, backend: Backend) -> None:
        self._preprocessor, self._backend = preprocessor, backend
        self.stop: Callable[[], object] = lambda: None
        self._connection: Connection | None = None
        self._starting = threading.Lock()

    def connect(self) -> Connection:
        with self._starting:
            self._connection = self._connection or self._start()
            return self._connection

    def prepare(self, uploads: Sequence[Upload], *, last_try: bool = False) -> list[Prepared]:
        """If the child dies, each of its memes gets another try alone, so that only one that kills it fails."""
        try:
            connection = self.connect()
            connection.send(uploads)
            while not isinstance(answers := connection.recv(), list):
                connection.send(self._run_graph(*answers))
            return answers
        except (EOFError, ConnectionError):
            self._connection, status = None, self.stop()
        if last_try:
            fault = f"the process that was decoding this meme ended with status {status}"
            return [
                FailedPrediction(InferenceError(f"{fault}. It may have crashed on the image, or run out of memory"))
            ]
        return [self.prepare([upload], last_try=True)[0] for upload in uploads]

    def _start(self) -> Connection:
        connection, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-W", "ignore", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | ENVIRONMENT,
                start_new_session=True,  # Ctrl-C and a server's signals are for the main process alone.
            )
        self.stop = weakref.finalize(self, _stop, process)
        remote = _RemoteBackend(self._backend.hardware, dict(self._backend.signatures), self._backend.max_batch)
        try:
            connection.send((replace(self._preprocessor, threads=1, backend=remote), Image.MAX_IMAGE_PIXELS))
            connection.recv()
        except (EOFError, ConnectionError) as error:
            if process.wait() >= 0:
                raise DeviceError(f"{sys.executable} could not start as a decoder process. It printed why") from error
            raise
        return connection

    def _run_graph(self, name: str, batch: PaddedBatch) -> Batch | Exception:
        try:
            return self._backend.submit(name, batch)()
        except Exception as error:
            return error


def _stop(process: "subprocess.Popen[bytes]") -> int:
    process.kill()  # In a fork this does nothing, because the process is not its child.
    return process.wait()


def serve(descriptor: int) -> None:
    """Be a decoder process."""
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        preprocessor, Image.MAX_IMAGE_PIXELS = connection.recv()
        preprocessor.backend.connection = connection
        connection.send(True)
        while True:
            connection.send([prepare(preprocessor, upload) for upload in connection.recv()])


@dataclass
class _RemoteBackend(Backend):
    """The main process's backend, as a child sees it."""

    hardware: str
    signatures: Mapping[str, Signature]
    max_batch: int | None
    connection: Connection | None = None
    workers: int = 1

    def submit(self, name: str, batch: PaddedBatch) -> Callable[[], Batch]:
        assert self.connection is not None
        self.connection.send((name, batch))
        answer: Batch | Exception = self.connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return lambda: answer
