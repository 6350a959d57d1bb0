"""`ntp-ext export`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ntp_ext.cli.errors import one_line_errors


def export(
    source: Annotated[
        Path, typer.Argument(help="A checkpoint; or a run or a folder of them, for the newest.")
    ],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the model.")],
    dtype: Annotated[
        str | None, typer.Option(help="fp32, bf16 or fp16.", show_default="as trained, fp32")
    ] = None,
) -> None:
    """Turn a checkpoint into a plain transformers model."""
    from ntp_ext.checkpoint.export import export_model
    from ntp_ext.checkpoint.manifest import Checkpoint, DamagedCheckpoint, checkpoints_in
    from ntp_ext.cli.training.folder import TOKENIZER, RunFolder

    with one_line_errors():
        if not source.is_dir():
            raise ValueError(f"{source} is not a folder")
        if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise ValueError(f"{out} is not an empty folder: choose another")
        found = checkpoints_in(source) or checkpoints_in(RunFolder(source).checkpoints)
        if not found and not any([*source.glob("rank-*"), *source.glob("manifest.json")]):
            raise ValueError(f"{source} holds no checkpoint")
        path = found[0] if found else source.absolute()
        try:
            checkpoint = Checkpoint(path)
            kept = path.parent / TOKENIZER
            names = [file.relative_to(kept) for file in kept.rglob("*") if file.is_file()]
            files = {str(name): (kept / name).read_bytes() for name in names}
            export_model(checkpoint, out, dtype=dtype, side_files=files)
        except DamagedCheckpoint as error:
            older = [each for each in checkpoints_in(path.parent) if each.name < path.name]
            raise ValueError(f"{error}. Try the older {older[0]}" if older else error) from None
    kind = "model" if checkpoint.content["model_files"] else "state dict"
    typer.echo(f"the {kind} of step {checkpoint.content['ledger']['steps']} is in {out}")
