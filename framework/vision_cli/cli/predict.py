"""`vision-cli predict`."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vision_cli.cli.output import (
    AsCsv,
    AsJson,
    client,
    one_of,
    print_csv,
    print_json_list,
    print_table,
    progress_line,
    tell,
)
from vision_cli.cli.submit import ModelArgument
from vision_cli.errors import VisionError, plural
from vision_cli.reports.formats import percent

if TYPE_CHECKING:
    from vision_cli.inference.predictor import Prediction, Predictor
    from vision_cli.jobs.references import LocalModel

app = typer.Typer()
Device = Annotated[str, typer.Option(help="One of: auto, cpu, cuda, mps.")]
_TABLE_ROWS = 1000


def load_predictor(model: LocalModel, device: str) -> Predictor:
    # Idle OpenMP threads would spin on the cores that are decoding the next images. Read as torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # As in training.
    from vision_cli.inference.devices import keep_freed_memory
    from vision_cli.inference.predictor import Predictor

    keep_freed_memory()
    return Predictor(model.path, device, versions=model.versions)


@app.command()
def predict(
    model: ModelArgument,
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="Images, or folders of them.")],
    top_k: Annotated[int, typer.Option("--top-k", "-k", metavar="N", min=1, help="How many classes to list.")] = 3,
    min_confidence: Annotated[float, typer.Option(metavar="X", min=0, max=1, help="Answer 'unsure' below this.")] = 0,
    sort_into: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the images into a folder per class.")
    ] = None,
    explain: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a heat map for each image.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Label images on this machine. A bad file gets an error row, and the rest go on."""
    one_of(json=as_json, csv=as_csv)
    outputs = [folder for folder in (sort_into, explain) if folder]
    if clash := {Path(path).resolve() for path in paths} & {folder.resolve() for folder in outputs}:
        raise VisionError(f"{clash.pop()} is both read and written. Write to a folder of its own; it may be inside.")
    from vision_cli.data.inputs import Inputs
    from vision_cli.inference.model_file import read_info

    found = client().find_model(model)
    inputs = Inputs(paths, read_info(found.path).preprocessing.rule, [folder for folder in outputs if folder.exists()])
    with inputs.decoding_ahead():  # Importing torch keeps only one core busy.
        predictor = load_predictor(found, device)
    from vision_cli.inference.filing import Explainer, Sorter

    sorter, explainer = sort_into and Sorter(sort_into, predictor.classes), explain and Explainer(explain)
    top_k, counts = min(top_k, len(predictor.classes)), Counter[str]()

    with progress_line(plain=sys.stdout.isatty() and (as_json or as_csv)) as progress:

        def results() -> Iterator[tuple[Prediction, dict[str, str]]]:
            for prediction in predictor.stream(inputs, top_k, min_confidence, progress=progress):
                files = {
                    "copy": sorter and sorter.copy(prediction),
                    "heat_map": explainer and explainer.draw(predictor, prediction),
                }
                written = {kind: str(path) for kind, path in files.items() if path}
                counts.update(["done", *written, *["bad"] * bool(prediction.error)])
                yield prediction, written

        stream = results()
        if as_json:
            print_json_list(prediction.as_dict() | written for prediction, written in stream)
        elif as_csv:
            others = [
                f"{name}_{rank}"
                for rank in range(1 if min_confidence else 2, top_k + 1)
                for name in ("label", "confidence")
            ]
            print_csv(["path", "label", "confidence", *others, "error"], (_csv_row(p, len(others)) for p, _ in stream))
        else:
            for rows in batched((_table_row(prediction) for prediction, _ in stream), _TABLE_ROWS, strict=False):
                print_table(["Image", "Label", "Confidence", "Also"], rows)
    for kind, noun, folder in (("copy", "sorted file", sort_into), ("heat_map", "heat map", explain)):
        if folder:
            tell(f"{plural(counts[kind], noun)} in {folder}.")
    if counts["bad"]:
        tell(f"{counts['bad']:,} of {plural(counts['done'], 'file')} could not be read.")
    raise typer.Exit(counts["bad"] == counts["done"])


def _csv_row(prediction: Prediction, others: int) -> list[Any]:
    ranked: list[Any] = [value for label, confidence in prediction.top for value in (label, round(confidence, 6))]
    confidence = prediction.confidence and round(prediction.confidence, 6)
    return [
        prediction.path,
        prediction.label,
        confidence,
        *(ranked[len(ranked) - others :] or [None] * others),
        prediction.error,
    ]


def _table_row(prediction: Prediction) -> list[Any]:
    others = prediction.top if prediction.unsure else prediction.top[1:]
    also = (
        f"error: {prediction.error}"
        if prediction.error
        else ", ".join(f"{label} {percent(share)}" for label, share in others)
    )
    return [prediction.path, prediction.label, percent(prediction.confidence), also]
