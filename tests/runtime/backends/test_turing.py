"""Engines for an RTX 20 card, by NVIDIA's real builder, which needs no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hcedge import DeviceError
from hcedge.backends.request import Request
from hcedge.backends.trt import library
from hcedge.backends.trt.engines import variant_engines
from hcedge.backends.trt.turing import expand_fp32_products
from hcedge.bundle.index import Bundle

trt = pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module")
def rtx():
    return library.Library(trt)


def test_the_fp32_head_builds_for_turing_only_with_its_products_expanded(rtx, bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path))
    request, card = Request(bundle, Bundle.read(bundle)), SimpleNamespace(name="RTX 2080", capability="75")
    head = variant_engines(request, request.variants("tensorrt")[0], rtx, card, 64)["head"]
    assert (len(head.profiles), head.plan()[1:4]) == (2, b"trt")
    monkeypatch.setattr(library, "expand_fp32_products", lambda *_: None)
    with pytest.raises(DeviceError, match="cannot build"):
        replace(head, max_batch=8).plan()


def evaluate(network, values):
    """Compute the layers that the expansion adds, with NumPy."""
    for layer in map(network.get_layer, range(2, network.num_layers)):
        first, *others = [values[layer.get_input(index).name] for index in range(layer.num_inputs)] or [None]
        if layer.type == trt.LayerType.CONSTANT:
            layer.__class__ = trt.IConstantLayer
            result = np.asarray(layer.weights)
        elif layer.type == trt.LayerType.UNSQUEEZE:
            result = np.expand_dims(first, tuple(others[0]))
        elif layer.type == trt.LayerType.ELEMENTWISE:
            layer.__class__ = trt.IElementWiseLayer
            result = {trt.ElementWiseOperation.PROD: np.multiply}[layer.op](first, *others)
        else:
            layer.__class__ = trt.IReduceLayer
            result = {trt.ReduceOperation.SUM: np.sum}[layer.op](first, layer.axes.bit_length() - 1)
        values[layer.get_output(0).name] = result
    return values


@pytest.mark.parametrize(("shape", "transposed"), [((4, 4), False), ((4, 4), True), ((4, 4, 4), False)])
def test_an_expanded_product_equals_the_matrix_product(rtx, shape, transposed):
    values = dict(zip("ab", np.random.default_rng(0).normal(size=(2, *shape)), strict=True))
    builder = rtx.create("Builder")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    a, b = (network.add_input(name, trt.float32, shape) for name in "ab")
    operation = trt.MatrixOperation.TRANSPOSE if transposed else trt.MatrixOperation.NONE
    reader = network.add_identity(network.add_matrix_multiply(a, trt.MatrixOperation.NONE, b, operation).get_output(0))
    expand_fp32_products(trt, network)
    expected = values["a"] @ (values["b"].T if transposed else values["b"])
    assert evaluate(network, values)[reader.get_input(0).name] == pytest.approx(expected)
