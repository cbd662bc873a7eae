"""A second form of an FP16 tower, with the fused operators of ONNX Runtime's CUDA provider.

TensorRT fuses the standard graph by itself, and takes no operator from outside the ONNX standard. The CUDA provider
launches about one kernel for each node, so it needs the fusions spelled out. Each operator here also runs on the CPU
provider, which lets the gate check this graph without a GPU.
"""

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hcedge_export.graphs.builder import MICROSOFT
from hcedge_export.graphs.dialects import OnnxRuntimeDialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.towers.description import Activation, Linear, Tower


class CudaDialect(OnnxRuntimeDialect):
    """FP16 throughout. LayerNorm needs no casts, because ONNX Runtime's kernel keeps its statistics in FP32."""

    float_type = np.float16

    def fused_attention(self, x: ir.Value, qkv: Linear, heads: int, *, causal: bool) -> ir.Value:
        """The operator applies its own causal mask. Given a tensor, it could not use its flash attention kernel."""
        attributes = {"num_heads": heads, "scale": 1.0, "unidirectional": int(causal)}
        return self.op("Attention", x, qkv.weight, qkv.bias, domain=MICROSOFT, **attributes)

    def hidden(self, x: ir.Value, layer: Linear, activation: Activation, gain: torch.Tensor | None = None) -> ir.Value:
        if activation == "quick_gelu" or gain is not None:  # QuickGelu takes no bias
            return super().hidden(x, layer, activation, gain)
        kind = "FastGelu" if activation == "gelu_tanh" else "BiasGelu"
        return self.op(kind, self.op("MatMul", x, layer.weight), layer.bias, domain=MICROSOFT)


def write_cuda_graph(tower: Tower, standard: Path) -> Path:
    """Write the fused graph beside the tower's saved standard FP16 graph, whose weights file it shares.

    The standard graph must have no part that stayed in FP32 for fear of overflow.
    """
    model = tower_graph(tower, CudaDialect)
    _fuse_residual_norms(model.graph)
    RemoveUnusedNodesPass()(model)
    _share_weights(model.graph, ir.load(standard).graph)
    path = standard.with_suffix(".cuda.onnx")
    ir.save(model, path)
    return path


def _fuse_residual_norms(graph: ir.Graph) -> None:
    """Turn each LayerNorm(stream + (product + bias)) into one SkipLayerNormalization, which also gives the sum.

    Its CUDA kernel keeps the statistics in FP32 if the session sets `enable_skip_layer_norm_strict_mode`.
    """
    for norm in [node for node in graph if node.op_type == "LayerNormalization"]:
        residual = _addition(norm.inputs[0])
        branch = residual and _addition(residual.inputs[1])
        if residual and branch:
            fused = ir.node(
                "SkipLayerNormalization",
                [branch.inputs[0], residual.inputs[0], *norm.inputs[1:], branch.inputs[1]],
                {"epsilon": norm.attributes["epsilon"]},
                domain=MICROSOFT,
                outputs=[ir.Value(name=name) for name in (f"{norm.name}.normed", "", "", f"{norm.name}.sum")],
                name=norm.name,
            )
            graph.insert_before(residual, fused)
            norm.outputs[0].replace_all_uses_with(fused.outputs[0])
            residual.outputs[0].replace_all_uses_with(fused.outputs[3])


def _addition(value: ir.Value | None) -> ir.Node | None:
    """The Add that computes this value, if it is one."""
    node = value and value.producer()
    return node if node and node.op_type == "Add" else None


def _share_weights(graph: ir.Graph, standard: ir.Graph) -> None:
    """Point each constant at equal bytes in the standard graph's weights file. The few others stay in the ONNX file."""
    stored = {_content(tensor): tensor for value in standard.initializers.values() if (tensor := value.const_value)}
    for value in graph.initializers.values():
        if value.const_value and isinstance(twin := stored.get(_content(value.const_value)), ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                twin.location,
                twin.offset,
                twin.length,
                twin.dtype,
                shape=twin.shape,
                name=str(value.name),
                base_dir=twin.base_dir,
            )


def _content(tensor: ir.TensorProtocol) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
