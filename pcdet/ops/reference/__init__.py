"""The `torch` backend: each operator's definition, short and plain, for any device. Kernels are checked against it."""
