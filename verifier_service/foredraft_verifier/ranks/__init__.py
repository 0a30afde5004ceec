"""Tensor parallelism: one model spread over ranks that are Ray actors.

verifier (`model`) ── pipes (`launch`) ── Ray's driver (`driver`) ── Ray calls ── ranks (`actor`, `rank`)
    └────────────────────── steps and KV blocks, over Gloo (`link`) ──────────────────┘
"""
