"""Calling the commands that start no process, in this one."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from ntp_ext.cli import main


def call(*arguments):
    """The exit status, the output and the errors."""
    out, errors = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["ntp-ext", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    return exit.value.code, out.getvalue(), errors.getvalue()


def printed(*arguments):
    status, out, errors = call(*arguments)
    assert (status, errors) == (0, ""), errors
    return out


def answer(*arguments):
    return json.loads(printed(*arguments, "--json"))


def refusal(*arguments):
    status, out, errors = call(*arguments)
    assert (status, out, errors.count("\n")) == (2, "", 1), errors
    return errors
