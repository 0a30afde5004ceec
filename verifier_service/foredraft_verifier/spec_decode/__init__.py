"""Gathers drafts, decides how many tokens to verify, and accepts them."""
