"""What a decoder process runs.

The main process first sends its `setup`, and the child answers True. After that, each list of tasks is answered by a
list of as many results. In between, the child may send batches for OCR's graphs, which the main process runs.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from PIL import Image

from hcedge.arrays import Pixels
from hcedge.backends import Backend, Batch
from hcedge.bundle.graphs import Signature
from hcedge.inference.memes import prepare
from hcedge.inference.pipeline.slots import Slots, map_slots
from hcedge.inputs.images import ImageSource
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

Task = tuple[ImageSource | int, str | None, int | None]
"""An image, its caption, and the slot for its pictures if one was free. A number is the size of a file in that slot."""


def serve(descriptor: int) -> None:
    """Prepare each list of tasks that arrives, until the main process goes away."""
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        preprocessor, memory, shape, Image.MAX_IMAGE_PIXELS = connection.recv()
        pixels = map_slots(memory, shape)
        if preprocessor.backend is not None:
            preprocessor.backend.connection = connection
        connection.send(True)
        while True:
            connection.send([_answer(preprocessor, pixels, *task) for task in connection.recv()])


def setup(preprocessor: Preprocessor, slots: Slots) -> tuple[object, ...]:
    """Return the first message for a child: all that it needs to prepare a meme as this process would."""
    backend = preprocessor.backend
    remote = backend and _RemoteBackend(backend.hardware, dict(backend.signatures), backend.max_batch)
    return replace(preprocessor, threads=1, backend=remote), slots.descriptor, slots.shape, Image.MAX_IMAGE_PIXELS


def _answer(
    preprocessor: Preprocessor, pixels: Pixels, image: ImageSource | int, caption: str | None, slot: int | None
) -> object:
    """Prepare one meme. If its pictures go into the slot, the answer is the views' fields, with their count."""
    try:
        found = prepare(
            preprocessor, (pixels[slot].ravel()[:image].tobytes() if isinstance(image, int) else image, caption)
        )
    except Exception as error:
        return error
    if slot is None or not isinstance(found, PreparedMeme) or (count := len(found.pixels)) > len(pixels[slot]):
        return found
    pixels[slot, :count] = found.pixels
    return vars(found) | {"pixels": count}


@dataclass
class _RemoteBackend(Backend):
    """The main process's backend, as a child sees it."""

    hardware: str
    signatures: Mapping[str, Signature]
    max_batch: int | None
    connection: Connection | None = None
    workers: int = 1

    def run(self, batches: Mapping[str, Batch]) -> Mapping[str, Batch]:
        assert self.connection is not None
        self.connection.send({name: dict(batch) for name, batch in batches.items()})
        answer: Mapping[str, Batch] | Exception = self.connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """Do nothing, because the main process owns the graphs."""
