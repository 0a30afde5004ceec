"""KV cache bookkeeping: blocks and prefix keys. Internal."""
