"""Calibrates and tunes a graph for each scheme, and gives the search the choices that remain."""
