"""pcdet's GPU kernels, in Triton.

Each operator has a reference of the same name and signature, in the same file of `pcdet.ops.reference`. The kernels
take float32, float16 and bfloat16, use no atomics, and get all their memory from torch.
"""

import triton  # noqa: F401  (so that importing the package shows whether its kernels can run)
