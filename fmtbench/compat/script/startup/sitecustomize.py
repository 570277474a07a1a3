"""Python runs this as it starts, since `fmtbench exec` has put its folder on PYTHONPATH.

Any Python that the script starts runs it too, so it must suit old ones and those without fmtbench.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]

try:
    from fmtbench.compat.script.hooks import install
except Exception as _error:
    if "FMTBENCH_EXEC_LEDGER" not in os.environ:
        _words = ("fmtbench: ", sys.executable, " runs as it is, since: ", str(_error), "\n")
        sys.stderr.write("".join(_words))
else:
    install()

# The system's or the user's own module of this name, which this one has hidden.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
