"""The packed matrix product, on which dense, convolution and recurrent layers are built.

`packing` lays out the weights and `staging` the rows. `gemm` loops over the tiles of `microkernel`.
"""
