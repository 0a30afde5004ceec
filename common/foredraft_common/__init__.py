"""What routers, verifiers and drafters share. All of it is internal."""
