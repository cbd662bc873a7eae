"""A bundle, loaded on a device."""

import os
from pathlib import Path

from hcedge.backends import EngineOptions
from hcedge.backends.devices import Request, open_backend
from hcedge.bundle.index import Bundle
from hcedge.inference.predictor import Predictor
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import Preprocessor


class Classifier(Predictor):
    """Scores memes with a bundle that `hcedge export` wrote. One instance serves any number of threads.

    Args:
        bundle: The bundle's folder.
        device: "tensorrt[:N]", "cuda[:N]", "cpu", or "auto" for the first of these that is present.
        precision: "fp32", "fp16", "int8", or "auto": FP16 on a GPU and INT8 on the CPU.
        threads: CPU threads. By default, as many as the process may use.
        limits: Bounds on one meme's size.
        target: "nvidia" runs the GPU's graphs even on the CPU, to check them there.
        engine_options: The largest batch and the workspace of TensorRT engines.
        bulk: On the CPU, load only what `predict_many` needs for long lists. A lone call then gets one core.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        limits: Limits | None = None,
        target: str = "auto",
        engine_options: EngineOptions | None = None,
        bulk: bool = False,
    ) -> None:
        if threads is not None and threads < 1:
            raise ValueError("threads must be at least 1")
        folder = Path(bundle)
        self.bundle = Bundle.read(folder)
        tokenizer = self.bundle.load_tokenizer(folder)
        request = Request(folder, self.bundle, precision, target, threads, engine_options or EngineOptions(), bulk)
        self.device, variant, backend = open_backend(request, device)
        preprocessor = Preprocessor(
            self.bundle.preprocessing, tokenizer, limits or Limits(), threads, variant.reduced_decoding
        )
        self.precision = variant.precision
        self.tolerances = variant.parity.tolerances
        super().__init__(variant.name, preprocessor, backend, self.bundle.outputs, self.bundle.model.fingerprint)
