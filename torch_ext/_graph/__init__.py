"""Captures a model as a graph, rewrites the graph onto our operators, and builds a module from it."""
