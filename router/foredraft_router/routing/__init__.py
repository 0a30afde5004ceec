"""Knows the verifiers and drafters, and chooses among them."""
