"""A bundle, loaded on a device."""

import os
from pathlib import Path

from hcedge.bundle import Bundle
from hcedge.devices import open_backend
from hcedge.limits import Limits
from hcedge.preprocessing import Preprocessor
from hcedge.scoring import Scorer


class Classifier(Scorer):
    """Scores memes with a bundle that `hcedge export` wrote. One instance serves any number of threads.

    Args:
        bundle: The bundle's folder.
        device: "auto" or "cpu".
        precision: "fp32", "int8", or "auto" for the fastest that the bundle has.
        threads: CPU threads. By default, as many as the process may use.
        limits: Bounds on one meme's size.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        limits: Limits | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise ValueError("threads must be at least 1")
        folder = Path(bundle)
        self.bundle = Bundle.read(folder)
        preprocessor = Preprocessor(self.bundle.preprocessing, self.bundle.load_tokenizer(folder), limits or Limits())
        variant, backend = open_backend(folder, self.bundle, device, precision, threads)
        self.precision = variant.precision
        self.tolerances = variant.parity.tolerances
        super().__init__(variant.name, preprocessor, backend, self.bundle.outputs)
