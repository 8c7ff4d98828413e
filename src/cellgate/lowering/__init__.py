"""From layers to arithmetic: which equations apply, with which constants. Every backend starts here."""
