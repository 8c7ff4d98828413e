"""From layers to arithmetic: which equations apply, and with which constants."""
