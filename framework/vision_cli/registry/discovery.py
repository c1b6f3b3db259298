"""Finding plugins through entry points. Loading one imports no other."""

import hashlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from vision_cli.errors import VisionError, did_you_mean
from vision_cli.registry.contracts import MARK, Kind, Plugin

KINDS: tuple[Kind, ...] = ("model", "dataset")
DEMO_DATASET = "shapes"
FALLBACK_DATASET = "folder"


@dataclass(frozen=True)
class Installed:
    """One row of `plugins list`."""

    kind: Kind
    name: str
    package: str
    summary: str
    error: str | None


def _entries(kind: Kind) -> list[EntryPoint]:
    return sorted(entry_points(group=f"vision_cli.{kind}s"), key=lambda entry: entry.name)


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def names(kind: Kind) -> list[str]:
    return sorted({entry.name for entry in _entries(kind)})


def unknown(kind: str, name: str, known: Iterable[str]) -> VisionError:
    hint = did_you_mean(name, known)
    return VisionError(f"No {kind} plugin is named '{name}'.{hint} See `vision-cli plugins list`.")


def find(kind: Kind, name: str) -> EntryPoint:
    """The one entry point of this name, without importing it."""
    entries = _entries(kind)
    matches = [entry for entry in entries if entry.name == name]
    if not matches:
        raise unknown(kind, name, (entry.name for entry in entries))
    if len(matches) > 1:
        packages = " and ".join(sorted(_package(entry) for entry in matches))
        raise VisionError(
            f"The packages {packages} both provide a {kind} plugin named '{name}'. "
            "Uninstall one, or rename its entry point."
        )
    return matches[0]


def load(kind: Kind, name: str) -> Plugin:
    return _load(kind, find(kind, name))


def _load(kind: Kind, entry: EntryPoint) -> Plugin:
    try:
        function = entry.load()
    except (Exception, SystemExit) as error:
        raise VisionError(
            f"The {kind} plugin '{entry.name}' from {_package(entry)} failed to import: {type(error).__name__}: {error}"
        ) from error
    plugin = getattr(function, MARK, None)
    if not isinstance(plugin, Plugin) or plugin.kind != kind:
        raise VisionError(f"{entry.value} is not a {kind} plugin. Decorate it with @{kind}_plugin().")
    return replace(plugin, name=entry.name)


def load_any(name: str) -> Plugin:
    """A plugin of either kind, for commands that take only a name."""
    for kind in KINDS:
        if name in names(kind):
            return load(kind, name)
    raise unknown("model or dataset", name, names("model") + names("dataset"))


def installed() -> list[Installed]:
    rows = []
    for kind in KINDS:
        for entry in _entries(kind):
            try:
                summary, problem = load(kind, entry.name).summary, None
            except VisionError as error:
                summary, problem = "", str(error)
            rows.append(Installed(kind, entry.name, _package(entry), summary, problem))
    return rows


def dataset_for(path: Path) -> Plugin:
    """The dataset plugin that recognises a path, else the one for class folders."""
    claims = []
    for entry in _entries("dataset"):
        try:
            plugin = _load("dataset", entry)
            if plugin.recognises and plugin.recognises(path):
                claims.append(plugin.name)
        except Exception:  # A broken plugin breaks only itself; `plugins list` shows why.
            continue
    if len(set(claims)) > 1:
        raise VisionError(f"{path} could be read as {' or '.join(claims)}. Choose one with --dataset.")
    return load("dataset", claims[0] if claims else FALLBACK_DATASET)


def source_of(plugin: Plugin) -> dict[str, str]:
    """The text of the plugin's file, and its digest."""
    try:
        text = inspect.getsource(inspect.getmodule(plugin.function) or plugin.function)
    except OSError, TypeError:  # Shipped without source.
        text = ""
    return {"name": plugin.name, "sha256": hashlib.sha256(text.encode()).hexdigest(), "source": text}
