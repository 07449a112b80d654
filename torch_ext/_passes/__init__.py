"""Graph to graph. `pipeline` lists the passes in order."""
