"""From a float graph and samples to an integer graph, and what that cost."""
