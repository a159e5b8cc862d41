"""A solution as an ONNX model, which runs without this package."""
