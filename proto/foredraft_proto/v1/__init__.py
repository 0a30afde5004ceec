"""The public API, `foredraft.v1`."""
