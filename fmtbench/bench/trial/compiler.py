"""Imported by the fork server, so that no trial spends half a second on starting numba.

Each still loads or compiles its own kernels, within its time to the first batch.
"""

from numba.core.registry import cpu_target

cpu_target.target_context.refresh()
