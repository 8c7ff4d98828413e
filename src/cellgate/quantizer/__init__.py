"""From a float graph and samples to an integer graph, and a report of what that cost.

`pipeline` has the steps in order, and is the place to start.
"""
