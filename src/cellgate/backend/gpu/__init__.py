"""The GPU backends.

`kernels` has the code generator and the portable kernels, and `nvidia` the kernels that are tuned
for tensor cores. `operations` chooses between them, and `planning` makes a list of launches, which
`opencl` and `cuda` run. The words are CUDA's: a thread block is OpenCL's work-group, and shared
memory is its local memory.
"""
