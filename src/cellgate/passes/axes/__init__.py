"""Follows an axis through a graph, and makes a fixed axis free.

`axis_maps` says how an axis can pass through each layer, and two analyses apply those maps.
`solver` finds a consistent `AxisPlacement` in the whole graph, or fails. `usage` walks forward from
an input and reports what the layers do along its axis, even where they cannot take another length.
`slices` and `resizing` work on the placement that either gives, for `free=` and streams alike.
`freeing` decides which axes a model gets, with the help of `batch`, `steps` and `single_step`.
"""
