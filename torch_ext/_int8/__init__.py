"""Calibration, and the rewrite of a float graph to bytes."""
