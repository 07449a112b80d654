"""Opens what format versions 1 and 2 stored. Only the public entry points import this."""
