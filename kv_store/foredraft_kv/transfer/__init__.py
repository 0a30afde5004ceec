"""KV transfer between pods: agreed over gRPC, carried by torch.distributed."""
