"""The CPU back end: kernels that numba compiles, and `render`, which runs a picture's actions."""
