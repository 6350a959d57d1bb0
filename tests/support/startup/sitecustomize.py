"""Runs first in each Python that the tests start, and hides its imports from the collector.

Going over torch's and transformers' objects, as they load and again at exit, is a third of a short
process. What is made from the first job on is collected as usual, as tests depend on how it ends.
"""

import gc
import sys


def _freeze_imports(phase, _):
    if phase != "start":
        return
    job = getattr(sys.modules.get("ntp_ext.comm.job"), "Job", None)
    if job and job._by_handle:
        gc.callbacks.remove(_freeze_imports)
    elif _is_importing():
        gc.freeze()


def _is_importing():
    frame = sys._getframe()
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    return frame is not None


gc.callbacks.append(_freeze_imports)
