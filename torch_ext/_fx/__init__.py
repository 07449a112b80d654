"""Tools for FX graphs, which the front ends and the compiler share."""
