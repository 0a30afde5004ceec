"""The router: public APIs, tokenizing and routing. Internal."""
