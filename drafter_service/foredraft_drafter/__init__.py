"""Proposers and their server. Internal."""
