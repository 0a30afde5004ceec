"""Drafts with an ordinary small model."""
