"""A run as one self-contained page."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vision_cli.errors import VisionError
from vision_cli.reports.pages import inline, jpeg, make_environment, render_page
from vision_cli.reports.pictures import THUMBNAIL, Pictures
from vision_cli.reports.run_view import RunView

if TYPE_CHECKING:
    from vision_cli.inference.predictor import Predictor


def report_page(view: RunView, find_pictures: Callable[[], Pictures], load_model: Callable[[], Predictor]) -> bytes:
    """Without the data or the model, the page says what it lacks and shows the rest."""
    pictures, predictor, lacking = None, None, None
    try:
        pictures = find_pictures() if view.suspects else None
        predictor = load_model() if pictures else None
    except VisionError as error:
        lacking = f"{'Heat maps' if pictures else 'Pictures'} are missing. {error}"

    def picture(row: dict[str, Any]) -> str | None:
        pixels = pictures.thumbnail(row["sample"]) if pictures else None
        return None if pixels is None else inline(jpeg(pixels))

    def heat(row: dict[str, Any]) -> str | None:
        source = pictures.source(row["sample"]) if pictures else None
        if predictor and source is not None:
            with suppress(VisionError):  # Not every model has one.
                return inline(jpeg(predictor.explain(source, row["predicted"], THUMBNAIL)))
        return None

    def chart(name: str) -> str:
        return inline(view.chart(name) or b"", "svg+xml")

    values = {"view": view, "run": view.run, "picture": picture, "heat": heat, "chart": chart, "lacking": lacking}
    return render_page(make_environment(), "report.html", linked=False, **values)
