"""The `cpu` backend: numba kernels, compiled on first use and cached on disk.

Each public function has a reference of the same name and signature, in the same file of `pcdet.ops.reference`.
"""

# RENAME: delete these two imports once benchmarks/speed/training.py patches pcdet.ops.cpu.convolution.convolve
from pcdet.ops.cpu.convolution import convolve as convolve
from pcdet.ops.cpu.convolution import weight_gradient as weight_gradient
