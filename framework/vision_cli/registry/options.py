"""A plugin's options: its typed parameters, less those that the framework passes."""

import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import BaseModel, TypeAdapter, create_model

from vision_cli.registry.contracts import Plugin
from vision_cli.spec import Options, validate

PROVIDED = {"model": ("num_classes", "in_channels", "img_size", "restoring"), "dataset": ("root",)}


def asks_for(plugin: Plugin, name: str) -> bool:
    return name in inspect.signature(plugin.function).parameters


def options_model(plugin: Plugin) -> type[BaseModel]:
    hints = get_type_hints(plugin.function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(plugin.function).parameters.items():
        if name in PROVIDED[plugin.kind] or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[name] = (hints.get(name, Any if default in (..., None) else type(default)), default)
    return create_model(plugin.name, __base__=Options, **fields)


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
