"""The kernels and their launchers. They import only torch and Triton, to run in a bare GPU image."""

# Part of the fingerprint: raise it when a change to the kernels can change a bit of any result.
KERNEL_VERSION = 3
