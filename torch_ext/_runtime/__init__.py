"""From a graph to programs, and the modules that users get."""
