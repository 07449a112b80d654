"""The two front ends, `dynamo` and `export`: a model becomes a graph of ATen's operators, with guards."""
