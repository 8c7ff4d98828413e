"""Running graphs: placement on backends, checks at the door, plans and streams."""
