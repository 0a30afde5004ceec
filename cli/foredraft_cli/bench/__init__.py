"""`foredraft bench`."""
