"""The commands of `ntp-ext`, one in each file."""

from typing import Annotated

import typer

JobArgument = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="The --out of `ntp-ext train`, or torchrun's MASTER_ADDR:MASTER_PORT."
    ),
]
