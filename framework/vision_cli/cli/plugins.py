"""`vision-cli plugins`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vision_cli.cli.flags import pairs, type_name
from vision_cli.cli.output import AsJson, command, print_json, print_table, say
from vision_cli.errors import VisionError, quoted

app = typer.Typer(help="List, inspect, write and check plugins.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The plugin's name.")]
Options = Annotated[list[str] | None, typer.Option("-P", "-D", metavar="KEY=VALUE", help="An option of the plugin.")]


@app.command("list")
def list_plugins(as_json: AsJson = False) -> None:
    """List the installed models and datasets."""
    from vision_cli.registry.discovery import installed

    plugins = installed()
    if as_json:
        print_json([asdict(plugin) for plugin in plugins])
    else:
        rows = ([p.kind, p.name, f"Broken. {p.error}" if p.error else p.summary] for p in plugins)
        print_table(["Kind", "Name", "Summary"], rows)


@app.command()
def show(
    name: Name,
    options: Options = None,
    img_size: Annotated[int | None, typer.Option(metavar="N", help="The example image's side.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a plugin's options and defaults, and a model's layers."""
    from vision_cli.registry import discovery
    from vision_cli.registry.options import options_model

    plugin, given = discovery.load_any(name), pairs(options or [], "-P")
    fields = options_model(plugin).model_fields
    known = [
        {
            "name": key,
            "type": type_name(f),
            "required": f.is_required(),
            "default": None if f.is_required() else f.default,
        }
        for key, f in fields.items()
    ]
    about: dict[str, Any] = {"name": name, "kind": plugin.kind, "summary": plugin.summary, "options": known}
    about["defaults"] = dict(plugin.training)
    if plugin.kind == "dataset" and (given or img_size):
        raise VisionError("Options change only how a model is shown. To try a dataset's, use `plugins check`.")
    if plugin.kind == "model" and all(key in given or not f.is_required() for key, f in fields.items()):
        from vision_cli.authoring.summary import EXAMPLE, example_config, example_network, layers_of

        config = example_config(plugin, given, **({"img_size": img_size} if img_size is not None else {}))
        layers, parameters, flops = layers_of(example_network(plugin, config, EXAMPLE.num_classes))
        main = {"img_size", "channels", "epochs", "batch_size", "optimizer", "lr", "finetune", *plugin.training}
        about["defaults"] = {key: value for key, value in config.given().items() if key in main}
        about |= {
            "example": asdict(EXAMPLE),
            "layers": list(map(asdict, layers)),
            "parameters": parameters,
            "flops": flops,
        }
    print_json(about) if as_json else _print(about)


def _print(about: dict[str, Any]) -> None:
    say(f"{about['name']} ({about['kind']}): {about['summary']}", "")
    if about["options"]:
        rows = ([o["name"], o["type"], "required" if o["required"] else o["default"]] for o in about["options"])
        print_table([f"Option ({'-P' if about['kind'] == 'model' else '-D'})", "Type", "Default"], rows)
        say()
    if about["defaults"]:
        example = (
            " for {train_images:,} images of {side} px in {num_classes} classes".format(**about["example"])
            if "example" in about
            else ""
        )
        say(f"Defaults{example}: {', '.join(f'{key}={value}' for key, value in about['defaults'].items())}")
    if "layers" in about:
        lines = [
            [x["name"], x["type"], "×".join(map(str, x["output"])), f"{x['parameters']:,}", f"{x['flops']:,}"]
            for x in about["layers"]
        ]
        say()
        print_table(
            ["Layer", "Type", "Output", "Parameters", "FLOPs"],
            [*lines, ["In all", "", "", f"{about['parameters']:,}", f"{about['flops']:,}"]],
        )


@app.command()
def new(
    name: Name,
    kind: Annotated[
        Literal["model", "dataset"], typer.Option(help="What the plugin provides: model or dataset.")
    ] = "model",
    as_json: AsJson = False,
) -> None:
    """Write an installable package in ./NAME, with one plugin and its test."""
    from vision_cli.authoring.scaffold import new_plugin

    files = new_plugin(name, kind, Path())
    if as_json:
        return print_json([str(path) for path in files])
    data = ["--data", "./photos"] if kind == "dataset" else []
    chosen = ["--plugin", name] if kind == "model" else ["--plugin", "resnet_small", "--dataset", name, *data]
    say(f"Wrote ./{name}. The plugin is in {files[1]}. Next:")
    say(f"  {quoted(sys.executable, '-m', 'pip', 'install', '-e', f'./{name}')}")
    say(f"  {command('plugins', 'check', name, *data)}")
    return say(f"  {command('submit', 'train', *chosen)}")


@app.command()
def check(
    name: Name,
    options: Options = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="For a dataset plugin, the data to try it on.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Try a plugin out, and catch the classic slips. Exits 1 if it finds any."""
    from vision_cli.authoring.check import run_checks

    checks = list(run_checks(name, data, pairs(options or [], "-P")))
    if as_json:
        print_json([asdict(result) for result in checks])
    else:
        print_table(
            ["Check", "State", ""], ([c.name, "problem" if c.problem else "ok", c.problem or ""] for c in checks)
        )
    raise typer.Exit(any(result.problem for result in checks))
