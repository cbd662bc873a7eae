"""The graph of the head, always in FP32: `image_features` and `text_features` to `scores` [batch, outputs]."""

import onnx_ir as ir

from hcedge_export.graphs.dialects import Dialect
from hcedge_export.model.head import Head, Perceptron
from hcedge_export.tower import Linear


def head_graph(head: Head) -> ir.Model:
    graph = Dialect("head")
    image = _project(graph, "image_features", head.image_projection)
    text = _project(graph, "text_features", head.text_projection)
    if head.shape.fusion == "align":
        fused = graph.op("Mul", image, text)
    else:
        matrix = graph.op("Mul", graph.op("Unsqueeze", image, [2]), graph.op("Unsqueeze", text, [1]))
        fused = graph.op("Reshape", matrix, [-1, head.shape.fused_width])
    scores = graph.op("Sigmoid", _perceptron(graph, fused, head.classifier))
    return graph.finish(scores, "scores", ["batch", head.shape.outputs])


def _project(graph: Dialect, name: str, projection: Perceptron) -> ir.Value:
    features = graph.input(name, ir.DataType.FLOAT, ["batch", projection.layers[0].in_features])
    x = _perceptron(graph, features, projection)
    return graph.op("Div", x, graph.op("Max", graph.op("ReduceL2", x, [1]), 1e-12))


def _perceptron(graph: Dialect, x: ir.Value, perceptron: Perceptron) -> ir.Value:
    for index, layer in enumerate(perceptron.layers):
        x = graph.linear(graph.op("Relu", x) if index else x, Linear(layer.weight.T, layer.bias))
    return x
