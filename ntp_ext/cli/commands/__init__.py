"""The commands of `ntp-ext`, one in each file."""

from typing import Annotated

import typer

_JOB = "The --out of `ntp-ext train`, or torchrun's MASTER_ADDR:MASTER_PORT."
JobArgument = Annotated[str, typer.Argument(metavar="JOB", help=_JOB)]
OptionalJobArgument = Annotated[
    str, typer.Argument(metavar="JOB", help=_JOB, show_default="the only one in --store")
]
StoreOption = Annotated[
    str | None,
    typer.Option(help="The job's etcd, unless JOB is a folder.", metavar="etcd://HOST:PORT,..."),
]
