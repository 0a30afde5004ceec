"""Tensor parallelism: one model spread over ranks that are Ray actors.

verifier (`model`) ── pipes (`launch`) ── Ray's driver (`driver`) ── Ray calls ── ranks (`actor`, `rank`)
    └──────────── steps, and commands for KV transfer (`transfer`, `agent`), over Gloo (`link`) ──┘
"""
