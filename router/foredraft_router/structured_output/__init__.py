"""Turns schemas and tools into the grammar that an answer must follow."""
