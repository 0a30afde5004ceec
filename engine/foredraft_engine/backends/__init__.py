"""Back ends supply the few operations that models are written in."""
