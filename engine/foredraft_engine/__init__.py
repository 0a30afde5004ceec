"""Models, back ends and sampling. Internal."""
