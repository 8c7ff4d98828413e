"""Compiles a model ahead of time, to an object file and a C header."""
