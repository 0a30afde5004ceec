"""Protocols between Foredraft's own processes."""
