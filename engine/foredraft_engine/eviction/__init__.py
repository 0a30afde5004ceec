"""Keeps a request within a KV budget, by TriAttention (arXiv 2604.04921) or a plain window."""
