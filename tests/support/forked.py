"""Running `ntp-ext` in real processes that are forked, and so need not import torch again."""

import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker, util
from tempfile import NamedTemporaryFile

import psutil
from huggingface_hub import constants

from ntp_ext.cli import main


def run_forked(arguments, environment, cwd, seconds):
    """Give the exit status, all output, and the processes that outlived the command."""
    with NamedTemporaryFile("r", errors="replace") as output:
        task = list(map(str, arguments)), environment, cwd or os.getcwd(), output.name  # noqa: PTH109
        process = multiprocessing.get_context("forkserver").Process(target=_command, args=task)
        process.start()
        try:
            process.join(seconds)
        finally:
            left = _session_of(process.pid)
            for each in left:
                with suppress(psutil.Error):
                    each.kill()
        return process.exitcode, output.read(), left


def _session_of(leader):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _command(arguments, environment, cwd, output):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    constants.HF_HUB_OFFLINE = True
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for descriptor in 1, 2:
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    # The command starts helpers of its own, as it always does.
    forkserver._forkserver.__init__()
    resource_tracker._resource_tracker.__init__()
    util.spawnv_passfds = _fork_helper
    sys.argv = ["ntp-ext", *arguments]
    main()


def _fork_helper(_, command, descriptors):
    if pid := os.fork():
        return pid
    try:
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *descriptors}:  # noqa: PTH208
            with suppress(OSError):
                os.close(descriptor)
        exec(command[command.index("-c") + 1])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
