"""Where a request arrives: the gRPC and HTTP APIs."""
