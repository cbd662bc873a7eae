"""The check on the device. FP16 faults depend on the GPU and the TensorRT version, so export cannot rule them out."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from hcedge.arrays import Floats, Integers, Pixels
from hcedge.backends import Backend


class ProbeErrors(msgspec.Struct, frozen=True):
    """Over all probes: the largest relative error of each tower's features, and the largest score difference."""

    image: float
    text: float
    score: float


@dataclass(frozen=True)
class Probes:
    """Generated tower inputs with the PyTorch reference's results."""

    pixels: Pixels
    token_ids: Integers
    lengths: Integers
    image: Floats
    text: Floats
    scores: Floats

    @classmethod
    def read(cls, path: Path) -> "Probes":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**arrays)

    def write(self, path: Path) -> None:
        np.savez_compressed(path, **vars(self))

    def errors(self, backend: Backend) -> ProbeErrors:
        """The probes run together and then one by one, because a GPU picks its kernels by shape."""
        windows = [ids[:length].tolist() for ids, length in zip(self.token_ids, self.lengths, strict=True)]
        errors = []
        for rows in (slice(None), *(slice(row, row + 1) for row in range(len(windows)))):
            image, text = backend.encode(self.pixels[rows], windows[rows])
            difference = np.abs(backend.score(image, text) - self.scores[rows]).max()
            errors.append((_relative(image, self.image[rows]), _relative(text, self.text[rows]), difference))
        return ProbeErrors(*np.max(errors, axis=0).tolist())

    def misses(self, backend: Backend, limits: ProbeErrors) -> list[str]:
        errors = msgspec.structs.asdict(self.errors(backend))
        return [
            f"{name} error {error:.3g}, at most {getattr(limits, name):.3g} allowed"
            for name, error in errors.items()
            if not error <= getattr(limits, name)  # so that NaN misses
        ]


def _relative(actual: Floats, expected: Floats) -> float:
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)))
