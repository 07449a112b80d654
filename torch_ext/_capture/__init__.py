"""Model to graph: observing, guards, sizes and parts."""
