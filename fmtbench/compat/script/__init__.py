"""`fmtbench exec`: an unchanged script, with torch's loader taken over and watched.

The command only sets the environment and becomes `python SCRIPT`. Every Python that inherits that
environment, such as a rank or a spawned worker, runs `startup/sitecustomize.py`. That waits until
the script imports torch, and then `hooks` changes torch's own DataLoader class, so that subclasses
and frameworks follow. Each process notes what it measures in one `ledger`, and the first of them
prints the `report` as it ends.
"""
