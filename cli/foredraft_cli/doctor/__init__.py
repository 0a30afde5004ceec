"""`foredraft doctor`: checks that a machine can serve, and how fast."""
