"""A plugin's options: its typed parameters, less those that the framework passes."""

import inspect
import json
import os
from annotationlib import Format
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import BaseModel, TypeAdapter, create_model

from vision_cli.errors import VisionError
from vision_cli.registry.contracts import Plugin
from vision_cli.spec import Options, validate

PROVIDED = {"model": ("num_classes", "in_channels", "img_size", "restoring"), "dataset": ("root",)}


def _parameters(plugin: Plugin) -> Mapping[str, inspect.Parameter]:
    # An annotation may use a name that only a type checker imports.
    return inspect.signature(plugin.function, annotation_format=Format.FORWARDREF).parameters


def asks_for(plugin: Plugin, name: str) -> bool:
    return name in _parameters(plugin)


def options_model(plugin: Plugin) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, parameter in _parameters(plugin).items():
        if name in PROVIDED[plugin.kind] or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[name] = (_type_of(plugin, parameter), default)
    return create_model(plugin.name, __base__=Options, **fields)


def _type_of(plugin: Plugin, option: inspect.Parameter) -> Any:
    if option.annotation is option.empty:
        return Any if option.default in (option.empty, None) else type(option.default)
    alone = SimpleNamespace(__annotations__={option.name: option.annotation})
    names = getattr(inspect.getmodule(plugin.function), "__dict__", {})
    try:
        return get_type_hints(alone, names, include_extras=True)[option.name]
    except NameError as error:
        raise VisionError(
            f"The type of the option '{option.name}' of the plugin '{plugin.name}' cannot be resolved: {error}. "
            "Import that name at the top of the plugin's file, outside any `if TYPE_CHECKING`."
        ) from None


def _from_text(annotation: Any, text: str) -> Any:
    """Read a flag's text as its option's type: as it stands, as JSON, or as a list with commas."""
    readings: list[Any] = [text, text.split(",")]
    with suppress(ValueError):
        readings.insert(1, json.loads(text))
    for reading in readings:
        with suppress(ValueError):
            return TypeAdapter(annotation).validate_python(reading)
    return text


def _checked(plugin: Plugin, given: Mapping[str, Any]) -> BaseModel:
    model = options_model(plugin)
    values = dict(given)
    for name, field in model.model_fields.items():
        if isinstance(values.get(name), str):
            values[name] = _from_text(field.annotation, values[name])
        if isinstance(values.get(name), Path):
            values[name] = Path(os.path.expanduser(values[name])).absolute()
    return validate(model, values, f"{plugin.name} option")


def resolve_options(plugin: Plugin, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option's value, as JSON types. TOML has no null, so a default of None is left unsaid."""
    checked = _checked(plugin, given)
    fields = type(checked).model_fields
    values = checked.model_dump(mode="json")
    return {name: value for name, value in values.items() if value is not None or fields[name].default}


def call(plugin: Plugin, options: Mapping[str, Any], **provided: Any) -> Any:
    """Call a plugin with its options and those of the provided values that it asks for."""
    wanted = {name: value for name, value in provided.items() if asks_for(plugin, name)}
    return plugin.function(**wanted, **dict(_checked(plugin, options)))
