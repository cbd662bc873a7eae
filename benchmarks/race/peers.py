"""The peers as backends, so that each gets hcedge's decoding, tokenizer, head, caption grouping and workers.

They resize with Pillow and decode at full size, because the shortcuts belong to the variants that passed the gate.
"""

import copy
import threading
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np

from hcedge.backends import Backend
from hcedge.backends.batching import stack_rows
from hcedge.backends.ort import open_session
from hcedge.bundle.signatures import text_signature
from hcedge.inference.towers import text_rows
from hcedge.inputs.preprocessing import Preprocessor

STOCK_ROUTE = "RapidOCR, then optimum FP32"
INPUTS = {"image": "pixel_values", "text": "input_ids"}


def tower_input(tower, part, mean, std):
    if tower == "text":
        return stack_rows(text_signature(77, 0), text_rows(part), range(len(part)))["token_ids"].astype(np.int64)
    pixels = np.ascontiguousarray(part.transpose(0, 3, 1, 2), np.float32)
    pixels -= 255 * np.float32(mean)[:, None, None]
    pixels /= 255 * np.float32(std)[:, None, None]
    return pixels


def on_torch(folder, tower, threads, *, compiled=False, dtype="float32"):
    import torch
    import transformers

    model = getattr(transformers, "CLIPVisionModel" if tower == "image" else "CLIPTextModel").from_pretrained(folder)
    model = model.to(getattr(torch, dtype))
    # Each tower is compiled for several batch sizes and thread counts. Past its limit, PyTorch would run eagerly.
    torch._dynamo.config.recompile_limit = 64
    model = torch.compile(model, dynamic=True, options={"freezing": True}) if compiled else model

    @torch.no_grad()
    def run(values):
        torch.set_num_threads(threads)
        return model(torch.from_numpy(values)).pooler_output.float().numpy()

    return run


def on_onnxruntime(folder, tower, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda values: session.run(["pooler_output"], {INPUTS[tower]: values})[0]


def on_openvino(folder, tower, threads, streams=1, *, dtype="f32"):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads * streams, "NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": dtype}
    model, own = openvino.Core().compile_model(folder / "model.xml", "CPU", settings), threading.local()

    def run(values):
        own.request = getattr(own, "request", None) or model.create_infer_request()
        return own.request.infer([values], share_inputs=True)["pooler_output"]

    return run


# For each peer, these are the converted form that it reads and the function that loads it.
PEERS = {
    "PyTorch eager": ("transformers", on_torch),
    "torch.compile": ("transformers", partial(on_torch, compiled=True)),
    "optimum FP32": ("optimum", on_onnxruntime),
    "optimum FP32, fused": ("fused", on_onnxruntime),
    "OpenVINO FP32": ("openvino", on_openvino),
    "PyTorch bfloat16": ("transformers", partial(on_torch, dtype="bfloat16")),
    "torch.compile bfloat16": ("transformers", partial(on_torch, compiled=True, dtype="bfloat16")),
    "OpenVINO bfloat16": ("openvino", partial(on_openvino, dtype="bf16")),
    "optimum dynamic INT8": ("dynamic", on_onnxruntime),
    "optimum static INT8": ("static", on_onnxruntime),
    "OpenVINO NNCF INT8": ("nncf", on_openvino),
    STOCK_ROUTE: ("optimum", on_onnxruntime),
}


def has_bfloat16():
    """Tell whether this CPU multiplies bfloat16 itself. Emulated, it is slower than FP32."""
    information = Path("/proc/cpuinfo")
    return information.exists() and "bf16" in information.read_text()


@dataclass(frozen=True)
class RapidOcrFirst(Preprocessor):
    """Reads a missing caption with RapidOCR's defaults. Workers that run side by side each get a single thread."""

    def prepare(self, image, caption, **hooks):
        if caption is not None:
            return super().prepare(image, caption, **hooks)
        caption = " ".join(_rapid_ocr(self.threads)(image).txts or ())
        return replace(super().prepare(image, caption, **hooks), ocr_text=caption)


@cache
def _rapid_ocr(threads):
    from rapidocr import RapidOCR

    return RapidOCR(
        params={"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": threads or -1}
    )


class Peer(Backend):
    """With one worker, every call spreads over all threads. With more, calls side by side get a thread each."""

    max_batch = None

    def __init__(self, name, folder, head, signatures, pixel_statistics, threads):
        sizes = {"image": 64, "text": 256, "head": 64}
        self.signatures = {
            name: msgspec.structs.replace(signatures[name], cpu_run_size=size, packs_rows=False)
            for name, size in sizes.items()
        }
        self.hardware, self.workers, self._folder, self._pixel_statistics = name, 1, folder, pixel_statistics
        self._head, self._lock, self._towers = open_session(head, 1), threading.Lock(), {}
        self._threads, self._streams = threads, {}
        self._twin = copy.copy(self)
        self._twin._threads, self._twin._streams = 1, {"streams": threads} if "OpenVINO" in name else {}

    def single_threaded(self):
        return getattr(self, "_twin", self)

    def close(self):
        self._towers.clear()

    def _tower(self, tower):
        form, load = PEERS[self.hardware]
        with self._lock:
            if (key := (tower, self._threads)) not in self._towers:
                self._towers[key] = load(self._folder / form / tower, tower, self._threads, **self._streams)
        return self._towers[key]

    def run(self, batches):
        return {
            name: {"scores" if name == "head" else "features": self._run(name, **batch)}
            for name, batch in batches.items()
        }

    def _run(self, graph, **inputs):
        if graph == "head":
            return self._head.run(None, inputs)[0]
        if graph == "text":
            return self._tower(graph)(inputs["token_ids"].astype(np.int64))
        return self._tower(graph)(tower_input(graph, inputs["pixels"], *self._pixel_statistics))
