"""Readers and the .tflite writer: tables from other runtimes' operators to our layers, and back.

Foreign conventions, such as gate orders and operand numbers, end here.
"""
