"""Operations that several formats have and that are no layer of ours, made from layers.

Each is a function of a builder and unquantized tensors. Negative axes count from the end.
"""
