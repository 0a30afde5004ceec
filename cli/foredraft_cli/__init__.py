"""The `foredraft` command. Internal."""
