"""Runs the sequences of a request on verifiers, and moves them when one fails."""
