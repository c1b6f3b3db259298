"""`vision-cli export`, `serve` and `ui`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vision_cli.cli.output import AsJson, client, print_json, say, size, tell
from vision_cli.cli.predict import Device, load_predictor
from vision_cli.cli.submit import ModelArgument

app = typer.Typer()

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs a token.")]
Port = Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")]
Token = Annotated[
    str | None,
    typer.Option(metavar="SECRET", envvar="VISION_TOKEN", help="A secret that all requests but /health need."),
]
AllowHost = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Another name that this server goes by.")]


@app.command()
def export(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    kind: Annotated[
        Literal["safetensors", "onnx"] | None,
        typer.Option("--format", help="safetensors or onnx. By default, the output's ending."),
    ] = None,
    keep_hashes: Annotated[
        bool, typer.Option("--keep-hashes", help="Keep a hash of each image that it has seen, to score it elsewhere.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a model to one file, after checking that it predicts what `predict` does."""
    gap = client().export(model, output, kind, keep_hashes=keep_hashes)
    if as_json:
        print_json({"path": str(output), "bytes": output.stat().st_size, "largest_difference": gap})
    else:
        say(f"Wrote {output} ({size(output.stat().st_size)}). Its probabilities match `predict` to within {gap:.0e}.")


@app.command()
def serve(
    model: ModelArgument,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token: Token = None,
    allow_host: AllowHost = None,
    device: Device = "auto",
) -> None:
    """Serve a model's predictions over HTTP."""
    from vision_cli.web.guard import Listener

    listener = Listener(host, port, token, allow_host or [])
    predictor = load_predictor(client().find_model(model), device)
    from vision_cli.web.serve import make_app

    tell(f"Serving at {listener.url} with docs at /docs. Try: curl -F file=@photo.jpg {listener.url}/predict")
    listener.serve(make_app(predictor))


@app.command()
def ui(host: Host = "127.0.0.1", port: Port = 8080, token: Token = None, allow_host: AllowHost = None) -> None:
    """Open the dashboard: runs, live curves, mistakes and workers."""
    from vision_cli.web.dashboard import make_app
    from vision_cli.web.guard import Listener

    listener = Listener(host, port, token, allow_host or [])
    dashboard = make_app(client())
    tell(f"The dashboard is at {listener.url}{'/?token=YOUR_TOKEN' if token else ''} until you press Ctrl-C.")
    listener.serve(dashboard)
