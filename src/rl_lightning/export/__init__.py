"""A policy as an ONNX file or an MLflow model, which run without torch."""
