"""TensorRT 10.3 to 11.x and TensorRT-RTX: building engines, caching them and running them."""
