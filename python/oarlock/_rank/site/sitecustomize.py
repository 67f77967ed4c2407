"""Takes over an interpreter that an agent started, while Python is still starting up.

When `serve` returns, this process is a rank, and Python goes on to run the user's program by
itself. So `__main__`, tracebacks, exit handlers and exit statuses are the real thing.
"""

import gc
import os
import sys

_here = os.path.dirname(__file__)
sys.path.remove(_here)
sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(_here))))
import oarlock  # noqa: E402, F401

del sys.path[0]

# The environment's own `sitecustomize`, if it has one, takes our place.
_ours = sys.modules.pop("sitecustomize")
import site  # noqa: E402

site.execsitecustomize()

try:
    # Our own imports leave no garbage. `serve` turns it on again.
    gc.disable()
    from oarlock._rank.interpreter import serve

    serve()
except BaseException as _error:
    # Python would print a line and run the program, with no rank's variables.
    sys.__excepthook__(type(_error), _error, _error.__traceback__)
    os._exit(1)

if "sitecustomize" not in sys.modules:
    raise ImportError(name="sitecustomize")
