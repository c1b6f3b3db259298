"""The templates that the reports and the dashboard share. Everything in them is escaped."""

import base64
import io
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from vision_cli.errors import plural, some
from vision_cli.reports import formats


def make_environment(*packages: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package) for package in (*packages, "vision_cli.reports")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "percent": formats.percent,
        "duration": formats.duration,
        "number": "{:,}".format,
        "plural": plural,
        "some": some,
        "metric": lambda value, name: formats.shown_metric(name, value),
        "data_name": formats.data_name,
    }
    return environment


def render_page(environment: Environment, template: str, **values: Any) -> bytes:
    # A file's name may hold bytes that UTF-8 cannot.
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def jpeg(picture: Any) -> bytes:
    """From a PIL image, or from H×W×C pixels."""
    if not isinstance(picture, Image.Image):
        picture = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def inline(data: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
