"""What `scripts/gpu-check` runs. It needs only torch, Triton, transformers and grpcio."""
