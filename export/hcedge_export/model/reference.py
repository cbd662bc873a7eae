"""A trained model, and the PyTorch reference that every exported variant is compared with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import torch

from hcedge.backends import Backend, Batch, PaddedBatch
from hcedge.bundle.graphs import Signature, Tensor
from hcedge.bundle.settings import HATEFUL, LongCaptions, Output, Preprocessing
from hcedge.bundle.signatures import head_signature, image_signature, text_signature
from hcedge.errors import DeviceError
from hcedge.host.machine import cpu_name
from hcedge.host.progress import log
from hcedge.inference.decisions import with_threshold
from hcedge.inference.predictor import Predictor
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export.model.backbone import Backbone, hash_weights
from hcedge_export.model.head import Head
from hcedge_export.model.scripts import find_scripts

_BATCH = 16
_SHORT_HASH = 10  # With 100,000 training images, one other meme in ten million is taken for one of them.


@dataclass(frozen=True)
class Model:
    """A frozen backbone, a trained head, and the settings that they were trained with."""

    backbone: Backbone
    head: Head
    preprocessing: Preprocessing
    outputs: tuple[Output, ...] = (HATEFUL,)
    notes: tuple[str, ...] = ()
    """How the model came about, and what was assumed about it."""
    trained_on: frozenset[str] = frozenset()
    """Content hashes of the images that the head was fitted to."""
    ocr_scripts: tuple[str, ...] = ()
    """The names or files of the further scripts that OCR read during training."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights."""
        return hash_weights(self.head.state_dict(), self.backbone.fingerprint.encode())

    @property
    def short_hashes(self) -> str:
        """The training images, in the form that a bundle and a predictor keep them."""
        return " ".join(sorted(image[:_SHORT_HASH] for image in self.trained_on))

    def adjusted(
        self, threshold: float | None = None, long_captions: LongCaptions | None = None, find_views: bool | None = None
    ) -> "Model":
        """The same weights with other serving settings. A setting of None stays as it is."""
        model = self
        if threshold is not None:
            model = replace(model, outputs=with_threshold(self.outputs, threshold))
        settings = {"long_captions": long_captions, "find_views": find_views}
        if changes := {name: value for name, value in settings.items() if value is not None}:
            model = replace(model, preprocessing=msgspec.structs.replace(self.preprocessing, **changes))
        return model

    def preprocessor(self, limits: Limits | None = None) -> Preprocessor:
        scripts = find_scripts(self.ocr_scripts)
        return Preprocessor(self.preprocessing, self.backbone.tokenizer, limits or Limits(), ocr_scripts=scripts)

    def reference(self, limits: Limits | None = None, device: str = "auto", threads: int | None = None) -> Predictor:
        """Return the predictor that variants are compared with. `threads` applies to PyTorch in the whole process."""
        if threads:
            torch.set_num_threads(threads)
        backend = TorchBackend(self.backbone, self.head, best_device(device))
        log.info("Running pytorch-reference on %s", backend.hardware)
        preprocessor, seen = self.preprocessor(limits), self.short_hashes
        return Predictor("pytorch-reference", preprocessor, backend, self.outputs, self.fingerprint, trained_on=seen)


def default_preprocessing(
    backbone: Backbone, long_captions: LongCaptions = "windows", find_views: bool = False
) -> Preprocessing:
    architecture = backbone.spec.architecture
    size, context = architecture.vision_cfg.image_size, architecture.text_cfg.context_length
    return Preprocessing(size, context, long_captions, tokenization=backbone.tokenization, find_views=find_views)


def best_device(choice: str = "auto") -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if choice not in ("auto", *present):
        raise DeviceError(f"PyTorch cannot run on {choice} here, only on {', '.join(present)}")
    return torch.device(present[0] if choice == "auto" else choice)


class TorchBackend(Backend):
    """open_clip's own forward passes in FP32, with captions padded to the full context as open_clip pads them."""

    workers, max_batch = 1, None

    def __init__(self, backbone: Backbone, head: Head | None, device: torch.device) -> None:
        self._device, self._clip, self._head = device, backbone.clip.to(device), head
        self._mean, self._std = (torch.tensor(v, device=device) for v in (backbone.spec.mean, backbone.spec.std))
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
        self.hardware = f"{name}, PyTorch {torch.__version__}"
        declared = graph_signatures(backbone, head)
        padded = declared["text"].inputs | {"token_ids": Tensor("int32", (self._clip.context_length,))}
        declared["text"] = msgspec.structs.replace(declared["text"], inputs=padded)
        self.signatures = {name: msgspec.structs.replace(declared[name], cpu_run_size=_BATCH) for name in declared}

    def submit(self, name: str, batch: PaddedBatch) -> Callable[[], Batch]:
        # On a GPU, convolutions would otherwise round their inputs to 10 bits.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = self._forward(name, {key: torch.tensor(array) for key, array in batch.arrays().items()})
        return lambda: outputs

    def close(self) -> None:
        """The weights belong to the `Model`, so there is nothing to free."""

    def _forward(self, graph: str, inputs: Mapping[str, torch.Tensor]) -> Batch:
        if graph == "head" and self._head is not None:
            return {"scores": self._head.eval()(**inputs).sigmoid().numpy()}
        if graph == "text":
            return {"features": self._clip.encode_text(inputs["token_ids"].to(self._device).long()).cpu().numpy()}
        normalised = (inputs["pixels"].to(self._device) / 255 - self._mean) / self._std
        return {"features": self._clip.encode_image(normalised.permute(0, 3, 1, 2)).cpu().numpy()}


def graph_signatures(backbone: Backbone, head: Head | None = None, *, packed: bool = False) -> dict[str, Signature]:
    """Return the signatures of the towers' graphs, and of the head's if there is a head.

    `packed` is for graphs in a dialect that packs captions, as the CPU's do.
    """
    image, text = backbone.spec.architecture.vision_cfg, backbone.spec.architecture.text_cfg
    towers = {
        "image": image_signature(image.image_size, image.width),
        "text": text_signature(
            text.context_length, text.width, causal=backbone.tokenization.padding is None, packed=packed
        ),
    }
    return towers | ({"head": head_signature(image.width, text.width, head.shape.outputs)} if head else {})
