"""The NVIDIA graphs: their rules, their FP16 ranges, and NVIDIA's real builder."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from hcedge.backends.ort import open_session
from hcedge_export.bundling.specs import VARIANT_SPECS
from hcedge_export.graphs.rules import broken_rules
from hcedge_export.towers.description import Linear, describe_towers
from hcedge_export.towers.forward import run_tower

FP16 = next(spec for spec in VARIANT_SPECS if spec.name == "nvidia-fp16")
HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def first(model, kind, constant=False):
    return next(n for n in model.graph if n.op_type == kind and (n.inputs[0].const_value is not None) == constant)


def set_input(model, node, index, array):
    value = ir.val("changed", ir.tensor(array).dtype, array.shape, const_value=ir.tensor(array))
    model.graph.register_initializer(value)
    node.replace_input_with(index, value)


def insert(model, kind, node, *operands, **attributes):
    """A new node on the way into `node`."""
    added = ir.node(kind, [node.inputs[0], *operands], attributes, name="added")
    added.outputs[0].name, added.outputs[0].dtype = "added", attributes.get("to", node.inputs[0].dtype)
    model.graph.insert_before(node, added)
    node.replace_input_with(0, added.outputs[0])


def product_in_fp32(model):
    product = first(model, "MatMul")
    insert(model, "Cast", product, to=FLOAT)
    set_input(model, product, 1, product.inputs[1].const_value.numpy().astype(np.float32))


def quantize(index, array):
    return lambda model: set_input(model, first(model, "QuantizeLinear"), index, array)


def rename(kind, new, domain=""):
    def change(model):
        node = first(model, kind)
        node.op_type, node.domain = new, domain

    return change


def weights(model):
    return first(model, "DequantizeLinear", constant=True)


BREAKS = [
    ("opset 19", lambda m: m.opset_imports.update({"": 18})),
    ("IR version 10", lambda m: setattr(m, "ir_version", 11)),
    ("not a standard operator", rename("Sigmoid", "QuickGelu", "com.microsoft")),
    ("not a standard operator", rename("MatMul", "Attention")),
    ("not a standard operator", rename("MatMul", "QLinearMatMul")),
    ("not a standard operator", rename("Sigmoid", "DynamicQuantizeLinear")),
    ("scaled before", lambda m: insert(m, "Mul", first(m, "Softmax"), first(m, "Mul").inputs[1])),
    ("LayerNormalization must be in FP32", lambda m: insert(m, "Cast", first(m, "LayerNormalization"), to=HALF)),
    ("ReduceMean must be in FP32", rename("Sigmoid", "ReduceMean")),
    ("ReduceL2 must be in FP32", rename("Sigmoid", "ReduceL2")),
    ("cast before anything else", lambda m: insert(m, "Identity", first(m, "Cast"))),
    ("token_ids must be int32", lambda m: m.graph.inputs.append(ir.val("token_ids", ir.DataType.INT64, [1]))),
    ("mix FP16 and FP32", lambda m: set_input(m, first(m, "Mul"), 1, np.array(2, np.float32))),
    ("mix FP16 and FP32", quantize(1, np.array(0.1, np.float32))),
    ("not INT8 must be FP16", product_in_fp32),
    ("only int8", quantize(2, np.array(0, np.uint8))),
    ("no bias", lambda m: set_input(m, weights(m), 2, np.zeros(192, np.int32))),
    ("zero point must be 0", quantize(2, np.array(3, np.int8))),
    ("zero point must be explicit", lambda m: first(m, "QuantizeLinear").replace_input_with(2, None)),
    ("positive", quantize(1, np.array(-0.1, np.float16))),
    ("subnormal", quantize(1, np.array(1e-5, np.float16))),
    ("must be constants", lambda m: first(m, "QuantizeLinear").replace_input_with(1, first(m, "Mul").outputs[0])),
    ("one scale per tensor", quantize(1, np.ones(64, np.float16))),
    ("per output channel", lambda m: weights(m).attributes.add(ir.AttrInt64("axis", 0))),
    ("blocked", lambda m: weights(m).attributes.add(ir.AttrInt64("block_size", 32))),
    ("feed its MatMul directly", lambda m: insert(m, "Identity", first(m, "DequantizeLinear").successors()[0])),
]


@pytest.mark.parametrize(("rule", "change"), BREAKS, ids=[rule for rule, _ in BREAKS])
def test_each_rule_is_noticed_when_broken(bundle, rule, change):
    model = ir.load(bundle / "nvidia-int8" / "image.onnx")
    assert list(broken_rules(model, half=True)) == []
    change(model)
    assert any(rule in broken for broken in broken_rules(model, half=True))


def test_the_head_may_hold_no_fp16(bundle):
    model = ir.load(bundle / "head.onnx")
    insert(model, "Cast", first(model, "Relu"), to=HALF)
    assert "Relu must be in FP32" in "".join(broken_rules(model, half=False))


def test_what_would_overflow_stays_in_fp32(model, sample, tmp_path):
    tower, _ = describe_towers(model.backbone)
    assert FP16.write(tower, sample[:4], tmp_path / "plain.onnx") == []
    block = tower.blocks[1]
    loud = replace(block, mlp_input=Linear(block.mlp_input.weight * 3e4, block.mlp_input.bias))
    loud = replace(loud, mlp_output=Linear(block.mlp_output.weight / 1e3, block.mlp_output.bias))
    tower = replace(tower, blocks=(tower.blocks[0], loud, *tower.blocks[2:]))
    assert FP16.write(tower, sample[:4], tmp_path / "loud.onnx") == ["image.1.mlp_input", "image.1.mlp_output"]
    products = {
        node.name.partition("/")[0]: node.inputs[0].dtype
        for node in ir.load(tmp_path / "loud.onnx").graph
        if node.op_type == "MatMul"
    }
    assert (products["image.1.mlp_output"], products["image.1.qkv"]) == (FLOAT, HALF)
    (features,) = open_session(tmp_path / "loud.onnx").run(None, {"pixels": sample.pixels})
    np.testing.assert_allclose(features, run_tower(tower, sample, torch.device("cpu")), atol=0.02)


def test_the_real_builder_builds_fp16_and_int8_engines(cli, tiny, training_manifest, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path / "cache"))
    options = ("--data", training_manifest, "--target", "nvidia", "--engines")
    result = cli("export", tiny / "model", "-o", tmp_path / "bundle", *options)
    plans = list((tmp_path / "cache" / "engines").glob("*.engine"))
    assert len(plans) == 5  # the head is shared
    assert all(plan.read_bytes()[1:4] == b"trt" for plan in plans)  # TensorRT's own header: the plans are raw
    assert result.stdout.count("unverified until first use") == (0 if torch.cuda.is_available() else 6)
    assert "Building" not in cli("build", tmp_path / "bundle").stderr
