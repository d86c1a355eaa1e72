"""pcdet's GPU kernels, in Triton.

Each file has its *launchers* first: plain functions that allocate the results and choose a grid. Their kernels follow.
A launcher has a reference of the same name and signature, in the same file of `pcdet.ops.reference`, and that is the
place to start reading. The kernels take float32, float16 and bfloat16, use no atomics, and get all their memory from
torch.

Triton, for a reader who knows CUDA:

- A *program* is a thread block, of four warps unless the launch says otherwise. The code describes the whole block: a
  value is a *tile*, a small array of fixed shape, and the compiler spreads its elements (*lanes*) over the threads.
- A tensor arrives as a pointer to its first element. Adding a tile of offsets gives a tile of pointers. Tiles broadcast
  as in NumPy, so `[M, 1]` rows and `[1, N]` columns address an `[M, N]` block.
- Lanes do not branch. A `mask` turns a load or a store off in some of them, and such a load gives `other`. An `if` or a
  loop is taken by the whole program.
- A `tl.constexpr` argument, written in capitals, is a template parameter: each new value compiles a new kernel.

`pooling` has the simplest kernels.
"""

import triton  # noqa: F401  (so that importing the package shows whether its kernels can run)
