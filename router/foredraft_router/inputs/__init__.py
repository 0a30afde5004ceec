"""Turns a request into token ids and checked settings."""
