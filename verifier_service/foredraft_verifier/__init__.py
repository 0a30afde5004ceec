"""The verifier: scheduling, acceptance and draft-length control. Internal."""
