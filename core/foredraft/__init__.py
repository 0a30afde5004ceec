"""Client for Foredraft clusters."""
