"""The details of a failed call, as the Python client reads them. Internal."""
