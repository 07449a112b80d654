"""Graph to program, and the modules that users get."""
