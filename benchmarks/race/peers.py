"""The peers as backends, so that each gets hcedge's decoding, tokenizer, head, caption grouping and workers."""

import threading
from functools import partial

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


def on_torch(folder, tower, threads, *, compiled=False):
    import torch
    import transformers

    model = getattr(transformers, "CLIPVisionModel" if tower == "image" else "CLIPTextModel").from_pretrained(folder)
    model = torch.compile(model, dynamic=True, options={"freezing": True}) if compiled else model

    @torch.no_grad()
    def run(values):
        torch.set_num_threads(threads)
        return model(torch.from_numpy(values)).pooler_output.numpy()

    return run


def on_onnxruntime(folder, tower, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda values: session.run(["pooler_output"], {INPUTS[tower]: values})[0]


def on_openvino(folder, tower, threads, streams=1):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads * streams, "NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": "f32"}
    model, own = openvino.Core().compile_model(folder / "model.xml", "CPU", settings), threading.local()

    def run(values):
        own.request = getattr(own, "request", None) or model.create_infer_request()
        return own.request.infer([values], share_inputs=True)["pooler_output"]

    return run


# By name: the converted form that it reads, and what runs that.
PEERS = {
    "PyTorch eager": ("transformers", on_torch),
    "torch.compile": ("transformers", partial(on_torch, compiled=True)),
    "optimum FP32": ("optimum", on_onnxruntime),
    "optimum FP32, fused": ("fused", on_onnxruntime),
    "OpenVINO FP32": ("openvino", on_openvino),
    "optimum dynamic INT8": ("dynamic", on_onnxruntime),
    "optimum static INT8": ("static", on_onnxruntime),
    "OpenVINO NNCF INT8": ("nncf", on_openvino),
}


class Peer(Backend):
    """With one worker, every call spreads over all threads. With more, calls side by side get a thread each."""

    max_batch = None

    def __init__(self, name, folder, head, signatures, pixel_statistics, threads):
        sizes = {"image": 64, "text": 256, "head": 64}
        self.signatures = {name: msgspec.structs.replace(signatures[name], cpu_run_size=sizes[name]) for name in sizes}
        self.hardware, self.workers, self._threads, self._single_threaded = name, 1, threads, None
        self._arguments, self._pixel_statistics = (name, folder, head, pixel_statistics), pixel_statistics
        self._head, self._lock = open_session(head, threads), threading.Lock()
        self._towers = self._open(threads)

    def _open(self, threads, **streams):
        name, folder, *_ = self._arguments
        form, engine = PEERS[name]
        return {tower: engine(folder / form / tower, tower, threads, **streams) for tower in INPUTS}

    def single_threaded(self):
        with self._lock:
            if self._single_threaded is None:
                self._single_threaded = object.__new__(Peer)
                streams = {"streams": self._threads} if "OpenVINO" in self.hardware else {}
                vars(self._single_threaded).update(vars(self), _towers=self._open(1, **streams))
        return self._single_threaded

    def close(self):
        self._towers = self._single_threaded = None

    def run(self, batches):
        return {
            name: {"scores" if name == "head" else "features": self._run(name, **batch)}
            for name, batch in batches.items()
        }

    def _run(self, graph, **inputs):
        if graph == "head":
            return self._head.run(None, inputs)[0]
        if graph == "text":
            return self._towers[graph](inputs["token_ids"].astype(np.int64))
        return self._towers[graph](tower_input(graph, inputs["pixels"], *self._pixel_statistics))
