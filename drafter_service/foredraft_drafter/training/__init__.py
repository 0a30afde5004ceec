"""Trains a DFlash drafter on a target's own completions."""
