"""The peers as backends, so that each gets hcedge's decoding, tokenizer, head, caption grouping and workers.

They resize with Pillow and decode at full size, because the shortcuts belong to the variants that passed the gate.
"""

import copy
import threading
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from hcedge.backends import Backend
from hcedge.backends.batching import stack_rows
from hcedge.backends.ort import open_session
from hcedge.bundle.signatures import text_signature
from hcedge.inference.towers import text_rows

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
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    model, own = openvino.Core().compile_model(folder / "model.xml", "CPU", settings), threading.local()

    def run(values):
        own.request = getattr(own, "request", None) or model.create_infer_request()
        if streams == 1:
            return own.request.infer([values], share_inputs=True)[0]
        own.request.start_async([values], share_inputs=True)  # This takes whichever stream is free.
        own.request.wait()
        return own.request.get_output_tensor().data.copy()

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
}


def has_bfloat16():
    """Tell whether this CPU multiplies bfloat16 itself. Emulated, it is slower than FP32."""
    information = Path("/proc/cpuinfo")
    return information.exists() and "bf16" in information.read_text()


class Peer(Backend):
    """With one worker, every call spreads over all threads. With more, calls side by side get a thread each."""

    max_batch = None

    def __init__(self, name, folder, head, signatures, pixel_statistics, threads):
        self.hardware, self.workers, self._folder, self._pixel_statistics = name, 1, folder, pixel_statistics
        self.signatures, self._threads, self._is_twin = signatures, threads, False
        self._head, self._lock, self._towers = open_session(head, 1), threading.Lock(), {}

    def with_settings(self, workers, batch_size):
        """Return a backend that shares the loaded towers. A run of the text tower takes 32 tokens for each picture."""
        peer, sizes = copy.copy(self), {"image": batch_size, "text": 32 * batch_size, "head": 64}
        if not self.signatures["text"].axes:  # SigLIP's captions have one length, so its runs are counted in rows.
            sizes["text"] = batch_size
        peer.workers = workers
        peer.signatures = {
            name: msgspec.structs.replace(self.signatures[name], cpu_run_size=size, packs_rows=False)
            for name, size in sizes.items()
        }
        return peer

    def single_threaded(self):
        twin = copy.copy(self)
        twin._is_twin = self.workers > 1
        return twin

    def submit(self, name, batch):
        outputs = {"scores" if name == "head" else "features": self._run(name, **batch.arrays())}
        return lambda: outputs

    def _tower(self, tower):
        form, load = PEERS[self.hardware]
        threads = 1 if self._is_twin else self._threads
        streams = {"streams": self._threads} if self._is_twin and "OpenVINO" in self.hardware else {}
        with self._lock:
            if (tower, threads) not in self._towers:
                self._towers[tower, threads] = load(self._folder / form / tower, tower, threads, **streams)
        return self._towers[tower, threads]

    def _run(self, graph, **inputs):
        if graph == "head":
            return self._head.run(None, inputs)[0]
        if graph == "text":
            return self._tower(graph)(inputs["token_ids"].astype(np.int64))
        if PEERS[self.hardware][0] == "openvino":  # This form normalises the pixels itself.
            return self._tower(graph)(inputs["pixels"])
        return self._tower(graph)(tower_input(graph, inputs["pixels"], *self._pixel_statistics))
