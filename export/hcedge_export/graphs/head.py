"""Writing the head's FP32 graph, which turns `image_features` and `text_features` into `scores` [batch, outputs]."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from torch import nn

from hcedge_export.graphs.dialects import Dialect
from hcedge_export.model.head import Head, Perceptron
from hcedge_export.towers.description import Linear

_MIN_NORM = 1e-12  # as in torch.nn.functional.normalize


def head_graph(head: Head, dialect: Callable[[str], Dialect] = Dialect, cross: Linear | None = None) -> ir.Model:
    """Build the graph. If `cross` is given, it is the INT8 form of a cross head's one large product."""
    graph = dialect("head")
    image_features = graph.input("image_features", ir.DataType.FLOAT, ["batch", head.shape.image_projection[0]])
    text_features = graph.input("text_features", ir.DataType.FLOAT, ["batch", head.shape.text_projection[0]])
    image = _project(graph, image_features, head.image_projection)
    text = _project(graph, text_features, head.text_projection)
    first, *rest = head.classifier.layers
    if head.shape.is_cross:
        x = graph.op("Add", _contract(graph, head, image, text, cross), first.bias)
    else:
        x = _linear(graph, _fuse(graph, head, image, text), first)
    logits = _after_relus(graph, x, rest)
    if head.shape.linear:
        features = graph.op("Concat", image_features, text_features, axis=1)
        logits = graph.op("Add", logits, _linear(graph, features, head.linear))
    # ONNX Runtime's own Sigmoid is accurate only to 1e-7, which would tie the scores of a confident head.
    odds_against = graph.op("Exp", graph.op("Neg", logits))
    scores = graph.op("Div", 1.0, graph.op("Add", odds_against, 1.0))
    return graph.finish(scores, "scores", ["batch", head.shape.outputs])


def _project(graph: Dialect, features: ir.Value, projection: Perceptron) -> ir.Value:
    first, *rest = projection.layers
    x = _after_relus(graph, _linear(graph, features, first), rest)
    return graph.op("Div", x, graph.op("Max", graph.op("ReduceL2", x, [1]), _MIN_NORM))


def _fuse(graph: Dialect, head: Head, image: ir.Value, text: ir.Value) -> ir.Value:
    def match(a: ir.Value, b: ir.Value) -> ir.Value:
        query, key = graph.op("Relu", _linear(graph, a, head.query)), graph.op("Relu", _linear(graph, b, head.key))
        return graph.op("ReduceSum", graph.op("Mul", query, key), [1])

    if head.shape.fusion == "cmaf":
        weight = graph.op("Sigmoid", graph.op("Sub", match(image, text), match(text, image)))  # a softmax of two
        image, text = graph.op("Mul", image, weight), graph.op("Mul", text, graph.op("Sub", 1.0, weight))
    if head.shape.fusion == "align":
        return graph.op("Mul", image, text)
    products = [graph.op("Mul", image, text)] if head.shape.fusion == "align_concat" else []
    return graph.op("Concat", *products, image, text, axis=1)


def _contract(graph: Dialect, head: Head, image: ir.Value, text: ir.Value, int8: Linear | None) -> ir.Value:
    """Apply the first layer as `Head` does. Gemm reads the weights in the checkpoint's layout, so none is copied."""
    weight, diagonal = head.cross_weights()
    partial = graph.linear(text, int8) if int8 else graph.op("Gemm", text, weight, transB=1)
    partial = graph.op("Reshape", partial, [-1, len(diagonal), head.shape.dim])
    result = graph.op("Squeeze", graph.op("MatMul", partial, graph.op("Unsqueeze", image, [2])), [2])
    if head.shape.fusion == "cross_nd":
        result = graph.op("Sub", result, graph.op("MatMul", graph.op("Mul", image, text), diagonal.T))
    return result


def _linear(graph: Dialect, x: ir.Value, layer: nn.Linear) -> ir.Value:
    return graph.linear(x, Linear(layer.weight.T, layer.bias))


def _after_relus(graph: Dialect, x: ir.Value, layers: Sequence[nn.Linear]) -> ir.Value:
    for layer in layers:
        x = _linear(graph, graph.op("Relu", x), layer)
    return x
