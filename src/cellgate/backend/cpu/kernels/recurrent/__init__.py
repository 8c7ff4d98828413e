"""Recurrent layers. `kernel` runs any cell, and `operation` chooses its variant and its
schedule."""
