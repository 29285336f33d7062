"""Whether the code runs in a notebook."""

import sys


def is_active() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
