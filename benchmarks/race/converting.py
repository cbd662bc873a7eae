"""Converting the towers with each peer's own tools. Each step first makes what it needs, and its files are kept.

SigLIP is converted for OpenVINO only, which is the fastest peer.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from msgspec import UNSET

from benchmarks.race.peers import INPUTS, tower_input
from hcedge import Classifier, Manifest
from hcedge_export import load_model
from tests.upstream import transformers_names

_CALIBRATION_MEMES = 64


class _Pooled(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, values):
        return self.model(values).pooler_output


@dataclass
class Converter:
    model: Path
    bundle: Path
    data: Path
    folder: Path

    def make(self, form, tower):
        path = self.folder / form / tower
        if not (path / "done").exists():
            path.mkdir(parents=True, exist_ok=True)
            getattr(self, form)(tower, path)
            (path / "done").touch()
        return path

    @cached_property
    def _backbone(self):
        return load_model(self.model).backbone

    def _calibration(self, tower):
        with Classifier(self.bundle, "cpu") as classifier:
            spec, pairs = self._backbone.spec, list(Manifest(self.data).pairs())
            chosen = np.random.default_rng(0).permutation(len(pairs))[:_CALIBRATION_MEMES]
            views = [classifier.preprocessor.prepare(*pairs[row]).first_view for row in chosen]
        parts = [picture[None] if tower == "image" else [window] for picture, window in views]
        return [{INPUTS[tower]: tower_input(tower, part, spec.mean, spec.std)} for part in parts]

    def _onnx(self, tower):
        return self.make("optimum", tower) / "model.onnx"

    def transformers(self, tower, path):
        architecture, prefix = self._backbone.spec.architecture, f"{tower}_encoder."
        shape = architecture.vision_cfg if tower == "image" else architecture.text_cfg
        sizes = {
            "hidden_size": shape.width,
            "intermediate_size": int(shape.mlp_ratio * shape.width),
            "num_hidden_layers": shape.layers,
            "hidden_act": "quick_gelu" if architecture.quick_gelu else "gelu",
        }
        if tower == "image":
            sizes |= {"image_size": shape.image_size, "patch_size": shape.patch_size}
            config = transformers.CLIPVisionConfig(num_attention_heads=shape.width // shape.head_width, **sizes)
            inner = (model := transformers.CLIPVisionModel(config)).vision_model
        else:
            config = transformers.CLIPTextConfig(num_attention_heads=shape.heads, **sizes)
            inner = (model := transformers.CLIPTextModel(config)).text_model
        weights = transformers_names(self._backbone.clip.state_dict())
        inner.load_state_dict({name.removeprefix(prefix): value for name, value in weights if name.startswith(prefix)})
        model.save_pretrained(path)

    def optimum(self, tower, path):
        from optimum.exporters.onnx import export, model_configs

        kind, settings = {
            "image": (transformers.CLIPVisionModel, model_configs.CLIPVisionModelOnnxConfig),
            "text": (transformers.CLIPTextModel, model_configs.CLIPTextOnnxConfig),
        }[tower]
        model = kind.from_pretrained(self.make("transformers", tower)).eval()
        with torch.no_grad():
            export(model, settings(model.config), path / "model.onnx", disable_dynamic_axes_fix=True)

    def fused(self, tower, path):
        from onnxruntime.transformers.optimizer import optimize_model

        config = transformers.AutoConfig.from_pretrained(self.make("transformers", tower))
        fused = optimize_model(
            str(self._onnx(tower)), "clip", config.num_attention_heads, config.hidden_size, opt_level=0
        )
        onnx.save(fused.model, path / "model.onnx")

    # optimum's quantizer passes these settings on to ONNX Runtime's. Seven-bit weights are its advice for AVX2.
    def dynamic(self, tower, path):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(self._onnx(tower), path / "model.onnx", ["MatMul"], per_channel=True, reduce_range=True)

    def static(self, tower, path):
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

        inputs = itertools.chain(self._calibration(tower), [None])
        reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(inputs)})()
        quantize_static(
            self._onnx(tower),
            path / "model.onnx",
            reader,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            extra_options={"MatMulConstBOnly": True},
        )

    def _traced(self, tower):
        """Convert the PyTorch module itself, as optimum-intel does, which keeps attention as one operator."""
        import openvino

        backbone = self._backbone
        size = backbone.spec.architecture.vision_cfg.image_size
        if backbone.spec.architecture.siglip is not UNSET:
            module = backbone.clip.visual if tower == "image" else backbone.clip.text
            length = backbone.spec.architecture.text_cfg.context_length
        else:
            kind = transformers.CLIPVisionModel if tower == "image" else transformers.CLIPTextModel
            module, length = _Pooled(kind.from_pretrained(self.make("transformers", tower))), -1
        if tower == "image":
            example, shape = torch.zeros(2, 3, size, size), [-1, 3, size, size]
        else:
            example, shape = torch.ones(2, max(length, 8), dtype=torch.long), [-1, length]
        with torch.no_grad():
            return openvino.convert_model(module.eval(), example_input=example, input=[(shape, example.dtype)])

    def openvino(self, tower, path):
        import openvino

        model, spec = self._traced(tower), self._backbone.spec
        if tower == "image":
            steps = openvino.preprocess.PrePostProcessor(model)
            steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
            steps.input().model().set_layout(openvino.Layout("NCHW"))
            pixels = steps.input().preprocess().convert_element_type(openvino.Type.f32)
            pixels.mean([255 * mean for mean in spec.mean]).scale([255 * std for std in spec.std])
            model = steps.build()
        openvino.save_model(model, path / "model.xml", compress_to_fp16=False)

    def nncf(self, tower, path):
        import nncf
        import openvino

        model, inputs = self._traced(tower), [each[INPUTS[tower]] for each in self._calibration(tower)]
        model = nncf.quantize(
            model, nncf.Dataset(inputs), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(inputs)
        )
        openvino.save_model(model, path / "model.xml", compress_to_fp16=False)
