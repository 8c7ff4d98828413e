"""Converts a model without state of its own to a graph of one chunk.

The *long call* is the model's result on all the chunks so far, and the new graph must equal it.
`time_axis` is the way in: it chooses among the `candidates` for time. `chunk_graph` then rebuilds
the model layer by layer, with `time_layers` for those that work along time, and `contexts` for the
earlier steps that they keep. A graph of a `fixed_length` is first given a symbolic one, and a graph
of exactly one step goes to `frames` instead.
"""
