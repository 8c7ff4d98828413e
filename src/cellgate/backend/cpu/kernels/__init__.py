"""The kernels that are tuned for CPUs. `operations` chooses among them for each layer."""
