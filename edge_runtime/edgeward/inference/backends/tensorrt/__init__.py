"""The TensorRT backend. Only its worker process imports TensorRT and pycuda."""
