"""The peers of `race_gpu.py`: the whole model in FP16, as a PyTorch user would run it.

Images are decoded with Pillow and captions are padded to the full context. In bulk, a DataLoader with a worker for
each spare core fills pinned batches. The peers get hcedge's tokenizer, and normalise their pixels on the GPU.
"""

import io
import tempfile
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hcedge.backends.trt.library import load_library
from hcedge.bundle.settings import main_outputs
from hcedge.host.machine import usable_cores
from hcedge_export import load_model

BATCH = 128
OCR_BATCH = 16  # A worker reads a whole batch, so larger ones would leave most workers idle on a short list.
GPU_OCR_WORKERS = 8  # Each holds a CUDA context of its own.
WORKSPACE_MEGABYTES = 4096
RUNS_BEFORE_CAPTURE = 3


class WholeModel(torch.nn.Module):
    """From uint8 pixels and token ids to scores. The head stays in FP32, as it does in hcedge."""

    def __init__(self, model, dtype):
        super().__init__()
        self.clip, self.head, self.dtype = model.backbone.clip.to(dtype), model.head.eval(), dtype
        self.outputs = len(main_outputs(model.outputs))
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(getattr(model.backbone.spec, name), dtype=dtype))

    def forward(self, pixels, token_ids):
        image = self.clip.encode_image(((pixels.to(self.dtype) - self.mean) / self.std).permute(0, 3, 1, 2))
        logits = self.head(image.float(), self.clip.encode_text(token_ids).float())
        return logits[:, : self.outputs].sigmoid().amax(1)


@dataclass
class Memes(torch.utils.data.Dataset):
    preprocessor: object
    ocr_on_gpu: bool
    pairs: list = ()
    ocr_threads: int = -1

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        return self.prepare(*self.pairs[row])

    def prepare(self, data, caption):
        settings, image = self.preprocessor.settings, Image.open(io.BytesIO(data)).convert("RGB")
        if caption is None:
            caption = " ".join(rapidocr(self.ocr_on_gpu, self.ocr_threads)(image).txts or ())
        window, token_ids = self.preprocessor.windows(caption)[0], torch.zeros(settings.context_length).long()
        token_ids[: len(window)] = torch.tensor(window)
        return torch.from_numpy(np.array(image.resize((settings.image_size,) * 2))), token_ids


@cache
def rapidocr(on_gpu, threads):
    """RapidOCR with its own settings. Naming the wheel's files keeps it from downloading any."""
    import rapidocr

    models = Path(rapidocr.__file__).with_name("models")
    settings = {f"{step.title()}.model_path": str(next(models.glob(f"*_{step}_*.onnx"))) for step in ("det", "rec")}
    engine = {"use_cuda": on_gpu, "intra_op_num_threads": threads}
    settings |= {f"EngineConfig.onnxruntime.{name}": value for name, value in engine.items()}
    return rapidocr.RapidOCR(params=settings | {"Global.log_level": "error", "Global.use_cls": False})


class Peer:
    def __init__(self, folder, name, device):
        import onnxruntime

        if device == "cpu" and name != "PyTorch eager":
            raise RuntimeError("it needs a GPU")
        torch.set_grad_enabled(False)
        model, self.device = load_model(folder), device
        ocr_on_gpu = device == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        self.memes = Memes(model.preprocessor(), ocr_on_gpu)
        self.setting = ""
        self.forward = WholeModel(model, torch.float16 if device == "cuda" else torch.float32).to(device)
        if name == "stock TensorRT":
            self.forward = StockEngine(build_stock_engine(self.forward, model.preprocessing, device))
        if name != "PyTorch eager":
            self.forward = partial(replay, self.forward, {})

    def predict(self, pair):
        return self.forward(*(tensor[None].to(self.device) for tensor in self.memes.prepare(*pair))).item()

    def start_bulk(self, pairs):
        """Start the workers with one pass that is not timed."""
        workers, reads = max(usable_cores() - 1, 1), pairs[0][1] is None
        on_gpu = reads and self.memes.ocr_on_gpu
        loader = torch.utils.data.DataLoader(
            replace(self.memes, pairs=pairs, ocr_threads=1),
            OCR_BATCH if reads else BATCH,
            num_workers=min(workers, GPU_OCR_WORKERS) if on_gpu else workers,
            pin_memory=self.device == "cuda",
            persistent_workers=True,
            multiprocessing_context="spawn" if reads else "fork",  # ONNX Runtime's sessions do not survive a fork.
        )

        self.setting = f"{loader.num_workers} workers, batch {loader.batch_size}"

        def run():
            batches = ([tensor.to(self.device, non_blocking=True) for tensor in batch] for batch in loader)
            return torch.cat([self.forward(*batch) for batch in batches]).tolist()

        run()
        return run

    def close(self):
        self.forward = None


def replay(forward, graphs, *inputs):
    """Run `forward` as one CUDA graph for each batch size."""
    if (size := len(inputs[0])) not in graphs:
        fixed, stream, graph = [tensor.clone() for tensor in inputs], torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(RUNS_BEFORE_CAPTURE):
                forward(*fixed)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # The DataLoader pins memory meanwhile.
            graphs[size] = graph, fixed, forward(*fixed)
    graph, fixed, scores = graphs[size]
    for target, tensor in zip(fixed, inputs, strict=True):
        target.copy_(tensor)
    graph.replay()
    return scores.clone()


def build_stock_engine(module, settings, device):
    """Export with `torch.onnx.export`, and build with a profile for one meme and a profile for large batches."""
    torch.backends.mha.set_fastpath_enabled(False)  # The fused operator has no ONNX form.
    rows = {"pixels": (settings.image_size, settings.image_size, 3), "token_ids": (settings.context_length,)}
    example = (
        torch.zeros(2, *rows["pixels"], dtype=torch.uint8, device=device),
        torch.ones(2, *rows["token_ids"], dtype=torch.long, device=device),
    )
    profiles = [
        {name: tuple((size, *shape) for size in sizes) for name, shape in rows.items()}
        for sizes in ((1, 1, 1), (1, BATCH, BATCH))
    ]
    with tempfile.TemporaryDirectory() as folder:
        path, axes = Path(folder) / "model.onnx", {name: {0: "batch"} for name in (*rows, "scores")}
        names = {"input_names": list(rows), "output_names": ["scores"]}
        torch.onnx.export(module, example, str(path), dynamic_axes=axes, opset_version=17, dynamo=False, **names)
        return bytes(load_library().build(path, profiles, WORKSPACE_MEGABYTES, None))


class StockEngine:
    """An engine that runs on PyTorch's tensors and current stream, with a context for each batch size."""

    def __init__(self, plan):
        self.library, self.contexts = load_library(), {}
        self.runtime = self.library.create("Runtime")
        self.engine = self.library.checked(self.runtime.deserialize_cuda_engine(plan), "load the stock engine")
        self.settings = self.library.trt.ExecutionContextAllocationStrategy.STATIC
        if self.library.portable:  # A CUDA graph would otherwise keep TensorRT-RTX's slow fallback kernels.
            self.settings = self.engine.create_runtime_config()
            eager = self.library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self.settings.dynamic_shapes_kernel_specialization_strategy = eager

    def __call__(self, pixels, token_ids):
        size, stream, checked = len(pixels), torch.cuda.current_stream().cuda_stream, self.library.checked
        tensors = {"pixels": pixels, "token_ids": token_ids, "scores": torch.empty(size, device="cuda")}
        if size not in self.contexts:
            self.contexts[size] = context = checked(
                self.engine.create_execution_context(self.settings), "create a context"
            )
            checked(context.set_optimization_profile_async(int(size > 1), stream), "choose a profile")
            for name in ("pixels", "token_ids"):
                checked(context.set_input_shape(name, tuple(tensors[name].shape)), f"shape {name}")
        for name, tensor in tensors.items():
            checked(self.contexts[size].set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        checked(self.contexts[size].execute_async_v3(stream), "run the stock engine")
        return tensors["scores"]
