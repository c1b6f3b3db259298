"""Settings, read from VISION_* environment variables."""

import os
import re
from pathlib import Path

from platformdirs import user_data_path
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from vision_cli.errors import VisionError

URLS = ("database_url", "broker_url", "artifacts_url")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VISION_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=lambda: user_data_path("vision-cli"))
    database_url: str | None = Field(None, repr=False)
    broker_url: str | None = Field(None, repr=False)
    artifacts_url: str | None = Field(None, repr=False)
    cache_dir: Path | None = None
    cache_gb: float = Field(50, ge=0)
    lease_seconds: PositiveFloat = 60
    sweep_seconds: PositiveFloat = 2
    idle_seconds: PositiveFloat = 60
    hang_seconds: PositiveFloat = 1800
    checkpoint_seconds: float = Field(60, ge=0)
    max_attempts: PositiveInt = 3
    min_free_gb: float = Field(1, ge=0)

    @field_validator("home", "cache_dir")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path)).absolute()

    @property
    def embedded(self) -> bool:
        """Whether the database, the broker and the artifacts all live in the home folder."""
        return self.database_url is None

    @property
    def cache(self) -> Path:
        return self.cache_dir or self.folder("cache")

    def folder(self, name: str = "") -> Path:
        """A folder in the private home, made on first use."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.home / name).mkdir(exist_ok=True)
        return self.home / name

    def environment(self) -> dict[str, str]:
        """The variables that give a child process these same settings."""
        values = self.model_dump(exclude_none=True, exclude_unset=True) | {"home": self.home}
        return {f"VISION_{name.upper()}": str(value) for name, value in values.items()}


def load_settings(home: str | Path | None = None) -> Settings:
    try:
        settings = Settings() if home is None else Settings(home=Path(home))
    except ValidationError as error:
        first = error.errors()[0]
        raise VisionError(f"VISION_{str(first['loc'][0]).upper()}: {first['msg']}.") from None
    missing = [f"VISION_{name.upper()}" for name in URLS if getattr(settings, name) is None]
    if 0 < len(missing) < len(URLS):
        raise VisionError(
            f"Set {' and '.join(missing)} too, or unset all three URLs to work on this machine alone. "
            "With half a cluster, workers and clients would not see the same runs and files."
        )
    if settings.broker_url and not re.fullmatch(
        r"rediss?://([^/#?@]*@)?[^/#?@]+(/\d*)?(\?(ssl_\w+=[^@&]*&?)+)?", settings.broker_url
    ):
        raise VisionError(
            "VISION_BROKER_URL must look like redis://:password@host:6379/0, with any special characters in the "
            "password percent-encoded. After a ?, only ssl_ options are taken."
        )
    return settings
