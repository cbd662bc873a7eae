"""The bundle format: a movable folder of ONNX graphs, which `bundle.json` describes."""
