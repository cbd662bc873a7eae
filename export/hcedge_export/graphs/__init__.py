"""Writing ONNX graphs straight from the weights."""
