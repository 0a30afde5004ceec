"""What Foredraft asks of the Kubernetes API."""
