"""The fork server's first import. Anywhere else it does nothing.

Collecting garbage among the objects that torch's import makes would take a third of the server's time.
"""

import atexit
import gc
import sys

if any("multiprocessing.forkserver import main" in word for word in sys.orig_argv):
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
