"""Checks of the kernels on the device at hand. Like the kernels, they import only torch and Triton."""
