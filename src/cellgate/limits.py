"""Bounds on what a model may ask for. They lie well above real models, and stop damaged ones."""

ELEMENTS = 2**31 - 1  # in one tensor
CONSTANT_BYTES = 2**30  # of one constant that is computed while loading
RANK = 8
LAYERS = 50_000
NESTING = 16  # of branches and loops
UNROLLED_TRIPS = 4096  # of a loop that is no LSTM or GRU
