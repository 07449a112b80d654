"""Calibration, the search under `max_error`, and the rewrite of a float32 graph to int8."""
