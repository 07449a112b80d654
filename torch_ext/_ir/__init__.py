"""The compiler's one graph: FX nodes that call ATen or an operator of the engine, each with typed facts."""
