"""One file for each family of operators, with the rules that lower ATen's nodes to the engine's."""
