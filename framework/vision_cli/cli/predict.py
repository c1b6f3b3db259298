"""`vision-cli predict`."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vision_cli.cli.output import (
    AsCsv,
    AsJson,
    client,
    one_format,
    print_csv,
    print_json_list,
    print_table,
    progress_line,
    tell,
)
from vision_cli.cli.submit import ModelArgument
from vision_cli.errors import plural
from vision_cli.reports.formats import percent

if TYPE_CHECKING:
    from vision_cli.inference.predictor import Prediction

app = typer.Typer()
Device = Annotated[str, typer.Option(help="One of: auto, cpu, cuda, mps.")]
_TABLE_ROWS = 1000


@app.command()
def predict(
    model: ModelArgument,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Images, or folders of them.")],
    top_k: Annotated[int, typer.Option("--top-k", "-k", min=1, help="How many classes to list.")] = 3,
    device: Device = "auto",
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Label images on this machine. A bad file gets an error row, and the rest go on."""
    one_format(as_json, as_csv)
    predictor = client().predictor(model, device)
    top_k, counts = min(top_k, len(predictor.classes)), {"done": 0, "bad": 0}

    with progress_line(plain=sys.stdout.isatty() and (as_json or as_csv)) as progress:

        def results() -> Iterator["Prediction"]:
            for prediction in predictor.stream(paths, top_k, progress=progress):
                counts["done"] += 1
                counts["bad"] += prediction.error is not None
                yield prediction

        stream = results()
        if as_json:
            print_json_list(prediction.as_dict() for prediction in stream)
        elif as_csv:
            others = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence")]
            print_csv(["path", "label", "confidence", *others, "error"], (_csv_row(p, top_k) for p in stream))
        else:
            while rows := [_table_row(prediction) for prediction in islice(stream, _TABLE_ROWS)]:
                print_table(["Image", "Label", "Confidence", "Also"], rows)
    if counts["bad"]:
        tell(f"{counts['bad']:,} of {plural(counts['done'], 'file')} could not be read.")
    if counts["bad"] == counts["done"]:
        raise typer.Exit(1)


def _csv_row(prediction: "Prediction", top_k: int) -> list[Any]:
    others = [value for label, confidence in prediction.top[1:] for value in (label, round(confidence, 6))]
    confidence = prediction.confidence and round(prediction.confidence, 6)
    return [
        prediction.path,
        prediction.label,
        confidence,
        *(others or [None] * 2 * (top_k - 1)),
        prediction.error,
    ]


def _table_row(prediction: "Prediction") -> list[Any]:
    others = ", ".join(f"{label} {percent(confidence)}" for label, confidence in prediction.top[1:])
    also = f"error: {prediction.error}" if prediction.error else others
    return [prediction.path, prediction.label, percent(prediction.confidence), also]
