"""Flags made from the spec's fields, so that each option is declared once."""

import inspect
import re
import tomllib
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from vision_cli.errors import VisionError
from vision_cli.spec import MODEL, SWEEP, Options, flag_of

Command = Callable[..., None]
_METAVARS = {
    "data": "PATH",
    "init": "MODEL",
    "split": "A/B/C",
    "split_from": "RUN",
    "group_by": "RULE",
    "rename_class": "OLD=NEW",
    "time_limit": "TIME",
}


def bare_type(field: FieldInfo) -> Any:
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        return next(option for option in get_args(kind) if option is not NoneType)
    return kind


def type_name(field: FieldInfo) -> str:
    kind = bare_type(field)
    if get_origin(kind) is Literal:
        return " | ".join(map(str, get_args(kind)))
    return {"tuple": "list", "dict": "table"}.get(name := getattr(kind, "__name__", str(kind)), name)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    (group, flag), kind, text = flag_of(name, field), bare_type(field), field.description
    metavar = _METAVARS.get(name, "KEY=VALUE" if get_origin(kind) is dict else None)
    if get_origin(kind) in (dict, list):
        kind = list[str]
    elif get_origin(kind) is Literal:  # Checked by the spec, so that every route gives one message.
        kind, text = str, f"{text} One of: {', '.join(get_args(kind))}."
    elif kind is bool:
        flag = f"{flag}/--no-{flag[2:]}"
    metavar = metavar or {int: "N", float: "X"}.get(kind)
    option = typer.Option(flag, help=text, rich_help_panel=group, show_default=False, metavar=metavar)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def with_flags(*specs: type[Options], without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each grouped option. It gets those that were typed in its `**options`."""
    fields = {
        name: field
        for spec in specs
        for name, field in spec.model_fields.items()
        if flag_of(name, field)[0] and name not in without
    }

    def decorate(function: Command) -> Command:
        def command(**values: Any) -> None:
            for name, field in fields.items():
                if values[name] is None or values[name] == []:
                    del values[name]
                elif get_origin(bare_type(field)) is dict:
                    values[name] = pairs(values[name], flag_of(name, field)[1])
            function(**values)

        own = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
        first = sorted(fields, key=lambda name: flag_of(name, fields[name])[0] not in (SWEEP, MODEL))
        parameters = own + [_parameter(name, fields[name]) for name in first]
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        return command

    return decorate


def pairs(items: Sequence[str], flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not key or not equals:
            raise VisionError(f"{flag} takes KEY=VALUE, not '{item}'.")
        if found.setdefault(key, value) != value:
            raise VisionError(f"{flag} gives '{key}' two values. Keep one.")
    return found


def apply_set(options: dict[str, Any], items: Sequence[str] | None) -> dict[str, Any]:
    """Add `--set key=value` and `--set table.key=value`. A value is TOML, or else plain text."""
    for key, text in pairs(items or [], "--set").items():
        table, dot, inner = key.partition(".")
        holder, name = (options.setdefault(table, {}), inner) if dot else (options, key.replace("-", "_"))
        if key in ("config", "foreground", "progress"):  # The client's own arguments.
            raise VisionError(f"Unknown option '{key}'.")
        if not isinstance(holder, dict) or name in holder:
            raise VisionError(f"'{key}' is given both by --set and by a flag. Keep one.")
        try:
            holder[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            holder[name] = text.split(",") if re.fullmatch(r"[\d.]+(,[\d.]+)+", text) else text
    return options
