"""The `cpu` backend: numba kernels, compiled on first use and cached on disk.

Each public function has a reference of the same name and signature, in the same file of `pcdet.ops.reference`.
"""
