"""The gRPC service, and what it takes in and sends out."""
