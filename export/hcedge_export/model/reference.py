"""A whole model, and running it in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import torch
from hcedge.bundle.settings import HATEFUL, LongCaptions, Output, Preprocessing
from hcedge.inference.towers import text_inputs

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.errors import DeviceError
from hcedge.host.machine import cpu_name
from hcedge.host.progress import log
from hcedge.inference.predictor import Predictor
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export.model.backbone import Backbone, hash_weights
from hcedge_export.model.head import Head
from hcedge_export.model.tokenizer import clip_tokenizer

_BATCH = 16


@dataclass(frozen=True)
class Model:
    backbone: Backbone
    head: Head
    preprocessing: Preprocessing
    outputs: tuple[Output, ...] = (HATEFUL,)
    notes: tuple[str, ...] = ()
    """How the model came about, and what was assumed about it."""
    trained_on: frozenset[str] = frozenset()
    """Content hashes of the images that the head was fitted to."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights."""
        return hash_weights(self.head.state_dict(), self.backbone.fingerprint.encode())

    def adjusted(self, threshold: float | None = None, long_captions: LongCaptions | None = None) -> "Model":
        """The same weights with other serving settings."""
        model = self
        if threshold is not None:
            outputs = (output if output.auxiliary else Output(output.name, threshold) for output in self.outputs)
            model = replace(model, outputs=tuple(outputs))
        if long_captions is not None:
            settings = msgspec.structs.replace(self.preprocessing, long_captions=long_captions)
            model = replace(model, preprocessing=settings)
        return model

    def preprocessor(self, limits: Limits | None = None) -> Preprocessor:
        return Preprocessor(self.preprocessing, clip_tokenizer(), limits or Limits())

    def reference(self, limits: Limits | None = None, device: str = "auto", threads: int | None = None) -> Predictor:
        """The predictor that every variant is held against. `threads` holds for all of PyTorch in this process."""
        if threads:
            torch.set_num_threads(threads)
        backend = TorchBackend(self.backbone, self.head, best_device(device))
        log.info("Running pytorch-reference on %s", backend.hardware)
        return Predictor("pytorch-reference", self.preprocessor(limits), backend, self.outputs, self.fingerprint)


def default_preprocessing(backbone: Backbone, long_captions: LongCaptions = "windows") -> Preprocessing:
    architecture = backbone.spec.architecture
    return Preprocessing(architecture.vision_cfg.image_size, architecture.text_cfg.context_length, long_captions)


def best_device(choice: str = "auto") -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if choice not in ("auto", *present):
        raise DeviceError(f"PyTorch cannot run on {choice} here, only on {', '.join(present)}")
    return torch.device(present[0] if choice == "auto" else choice)


class TorchTowers:
    """open_clip's own forward passes in FP32, with captions padded to the full context as it pads them."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self.device = device
        self._clip = backbone.clip.to(device)
        self._mean, self._std = (torch.tensor(v, device=device) for v in (backbone.spec.mean, backbone.spec.std))

    def encode_frames(self, pixels: Pixels) -> Floats:
        def encode(batch: torch.Tensor) -> torch.Tensor:
            normalised = (batch.to(self.device) / 255 - self._mean) / self._std
            features: torch.Tensor = self._clip.encode_image(normalised.permute(0, 3, 1, 2))
            return features

        # On a GPU, convolutions would otherwise round their inputs to 10 bits.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.cat([encode(batch) for batch in torch.tensor(pixels).split(_BATCH)]).cpu().numpy()

    @torch.inference_mode()
    def encode_windows(self, windows: Sequence[Tokens]) -> Floats:
        ids = torch.tensor(text_inputs(windows, self._clip.context_length)["token_ids"], device=self.device).long()
        return torch.cat([self._clip.encode_text(batch) for batch in ids.split(_BATCH)]).cpu().numpy()


class TorchBackend(TorchTowers):
    workers = 1

    def __init__(self, backbone: Backbone, head: Head, device: torch.device) -> None:
        super().__init__(backbone, device)
        self._head = head.eval()

    @property
    def hardware(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else cpu_name()
        return f"{name}, PyTorch {torch.__version__}"

    def single_threaded(self) -> "TorchBackend":
        return self

    def encode(self, pixels: Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
        return self.encode_frames(pixels), self.encode_windows(windows)

    @torch.inference_mode()
    def score(self, image_features: Floats, text_features: Floats) -> Floats:
        scores: Floats = self._head(torch.tensor(image_features), torch.tensor(text_features)).sigmoid().numpy()
        return scores

    def close(self) -> None:
        """The weights belong to the `Model`."""
