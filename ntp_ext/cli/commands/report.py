"""`ntp-ext report`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ntp_ext.cli.errors import one_line_errors
from ntp_ext.cli.render import answers
from ntp_ext.cli.render.answers import JsonOption, Rows, listed, printable
from ntp_ext.plan import Layout

if TYPE_CHECKING:
    from ntp_ext.metrics.history import History

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 62rem; margin: 2rem auto; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; }
img { width: 100%; }
table { border-collapse: collapse; margin: 1.5rem 0; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #ddd; padding: 0.2rem 0.7rem; text-align: right; }
.words { text-align: left; }
"""


def report(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its metrics.jsonl.")],
    out: Annotated[
        Path | None, typer.Option(help="The page to write.", show_default="RUN/report.html")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Sum up a training run, finished or not, and write one self-contained HTML page of it."""
    from ntp_ext.metrics.history import read_history  # no other command needs pydantic

    with one_line_errors():
        metrics = run / "metrics.jsonl" if run.is_dir() else run
        if not metrics.is_file():
            raise ValueError(f"{run} is neither a run's folder nor its metrics.jsonl")
        out = out or metrics.with_name("report.html")
        if out.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"--out must end in .html, and {out} does not")
        history = read_history(metrics)
        answer = _summarize(history, metrics.absolute().parent) | {"page": str(out)}
        tables = list(_tables(answer))

        from ntp_ext.cli.render.pictures import data_url, run_picture

        title = f"Run {answer['run']}"
        out.write_text(_page(title, data_url(run_picture(history)), tables), encoding="utf-8")
    if as_json:
        answers.print_json(answer)
    else:
        answers.print_parts([title, *tables, f"The page is {out}"])


def _summarize(history: "History", folder: Path) -> dict[str, Any]:
    kept, changes = history.kept, history.changes
    trained = [step for step in kept if not step.skipped]
    losses = [step.loss for step in trained if step.loss is not None]
    tokens = sum(step.tokens or 0 for step in kept)
    model = (folder / "model").glob("*.json")  # a run that was resumed may have an older one
    return {
        "run": folder.resolve().name,
        "finished": any(file.stat().st_mtime >= history.launched for file in model),
        "steps": max(changes[-1].step, kept[-1].step if kept else 0),
        "skipped_steps": sum(step.skipped for step in kept),
        "undone_steps": sum(change.undone_steps for change in changes),
        "first_loss": losses[0] if losses else None,
        "last_loss": losses[-1] if losses else None,
        "last_metrics": {name: value for step in trained for name, value in step.metrics.items()},
        "evaluations": [{"step": s, "loss": loss} for s, loss in history.evaluations.items()],
        "tokens": tokens,
        "seconds": history.seconds,
        "tokens_per_second": tokens / history.seconds if history.seconds else None,
        "lost_seconds": sum(change.stall_seconds + change.redo_seconds for change in changes),
        "changes": [asdict(change) for change in changes],
    }


def _tables(answer: dict[str, Any]) -> Iterator[Rows]:
    def figure(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    seconds, lost = answer["seconds"], answer["lost_seconds"]
    rows = [
        ["steps", f"{answer['steps']:,}"],
        ["skipped", f"{answer['skipped_steps']:,}"],
        ["undone by going back", f"{answer['undone_steps']:,}"],
        ["loss", f"{figure(answer['first_loss'], '.4f')} to {figure(answer['last_loss'], '.4f')}"],
        *(
            [f"held-out loss at step {each['step']:,}", figure(each["loss"], ".4f")]
            for each in answer["evaluations"][-1:]
        ),
        *([f"last {name}", figure(value, ".6g")] for name, value in answer["last_metrics"].items()),
        ["tokens", f"{answer['tokens']:,.0f}"],
        ["tokens/s, with all stalls", figure(answer["tokens_per_second"], ",.0f")],
        ["time", f"{seconds:,.1f} s"],
        ["lost to changes", f"{lost:,.2f} s" + (f" ({lost / seconds:.1%})" if seconds else "")],
    ]
    yield Rows(["finished" if answer["finished"] else "no final model", ""], rows)
    yield Rows(
        ["after step", "layout", "stall", "undone steps", "redoing", "moved", "cause"],
        [
            [
                *(f"{change['step']:,}", _layout(change), f"{change['stall_seconds']:,.2f} s"),
                *(f"{change['undone_steps']:,}", f"{change['redo_seconds']:,.2f} s"),
                f"{change['moved_bytes'] / 1e6:,.1f} MB",
                "; ".join(change["causes"] or ["start"])
                + (f", from {change['checkpoint']}" if change["checkpoint"] else ""),
            ]
            for change in answer["changes"]
        ],
        words=(1, 6),
    )


def _layout(change: dict[str, Any]) -> str:
    layout = Layout(tuple(change["tp"]), tuple(change["stages"]))
    if not layout.has_stages:
        return listed(layout.degrees)
    kinds = Counter(str(layout).split(","))
    return (
        str(layout)
        if len(layout.degrees) <= 12
        else ", ".join(f"{n:,} of {k}" for k, n in kinds.most_common())
    )


def _page(title: str, picture: str, tables: Sequence[Rows]) -> str:
    summary, changes = map(_html, tables)
    title = escape(printable(title))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>\n{summary}\n"
        f'<img alt="Loss, speed and each replica over time" src="{picture}">\n'
        f"<h2>Starts and changes</h2>\n{changes}\n</html>\n"
    )


def _html(table: Rows) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = (' class="words"' * (i == 0 or i in table.words) for i in range(len(cells)))
        texts = (escape(printable(cell)) for cell in cells)
        return "".join(f"<{tag}{k}>{text}</{tag}>" for k, text in zip(kinds, texts, strict=True))

    rows = row("th", table.headings), *(row("td", cells) for cells in table.rows)
    return "<table>\n" + "".join(f"<tr>{cells}</tr>\n" for cells in rows) + "</table>"
