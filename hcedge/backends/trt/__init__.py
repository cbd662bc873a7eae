"""TensorRT 10.3 to 11.x and TensorRT-RTX, on the CUDA driver's own bindings."""
