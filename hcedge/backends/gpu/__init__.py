"""What TensorRT and the CUDA provider share: the driver, pinned batches, streams and the check at start."""
