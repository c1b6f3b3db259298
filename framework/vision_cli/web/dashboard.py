"""The dashboard: pages over the same database, with nothing fetched from anywhere else."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException as Refusal

from vision_cli.client import Client
from vision_cli.data.progress import silent
from vision_cli.errors import VisionError
from vision_cli.reports import plots
from vision_cli.reports.pages import inline, jpeg, make_environment, render_page
from vision_cli.reports.paired import compare_and_pair
from vision_cli.reports.pictures import THUMBNAIL, Pictures, pictures_of
from vision_cli.reports.run_view import RunView
from vision_cli.store.database import DatabaseDown
from vision_cli.store.records import Status
from vision_cli.web.uploads import pixels_of, uploaded

if TYPE_CHECKING:
    from vision_cli.inference.predictor import Predictor

PAGE, IMAGES_PER_PAGE, CHANGES_PER_PAGE, LOG_LINES = 50, 96, 24, 500
Page = Annotated[int, Query(ge=1, le=10**6)]
Chosen = Annotated[list[int], Query(default_factory=list, max_length=20)]
_POLICY = (
    "default-src 'self'; style-src 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'; form-action 'self'"
)


def _url(path: str, **values: Any) -> str:
    return f"{path}?{urlencode({k: v for k, v in values.items() if v}, doseq=True)}".rstrip("?")


class Dashboard:
    def __init__(self, client: Client) -> None:
        self.client, self.store = client, client.store
        self._templates = make_environment("vision_cli.web")
        # A page asks for many images at once, and the first request should load for all of them.
        self._loading, self._computing = threading.Lock(), threading.Lock()
        self._pictures: Callable[[int], Pictures] = lru_cache(4)(
            lambda run: pictures_of(self.store, client.settings, client.run(run))
        )
        self._predictor: Callable[[int, Any], Predictor] = lru_cache(2)(
            lambda run, _finished: client.predictor(client.model_of_run(run), "cpu")
        )

    def render(self, template: str, code: int = 200, /, **values: Any) -> Response:
        return HTMLResponse(render_page(self._templates, template, url=_url, now=datetime.now(UTC), **values), code)

    def problem(self, request: Request, error: Exception) -> Response:
        code = error.status_code if isinstance(error, Refusal) else 503 if isinstance(error, DatabaseDown) else 404
        message = error.detail if isinstance(error, Refusal) else str(error)
        if isinstance(error, RequestValidationError):
            code, message = 400, f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}."
        part = request.headers.get("sec-fetch-dest") == "empty"  # A script asked, to show it within a page.
        return self.render("answer.html" if part else "problem.html", code, problem=message)

    def runs(
        self,
        status: str = "",
        plugin: str = "",
        dataset: str = "",
        tag: str = "",
        user: str = "",
        sort: str = "id",
        reverse: bool = False,
        page: Page = 1,
    ) -> Response:
        filters = {"status": status, "plugin": plugin, "dataset": dataset, "tag": tag, "user": user}
        given: dict[str, Any] = {name: value.strip() for name, value in filters.items() if value.strip()}
        found = self.client.runs(**given, sort=sort, reverse=reverse, limit=PAGE + 1, offset=(page - 1) * PAGE)
        values = {"filters": filters, "sort": sort, "reverse": reverse, "page": page, "statuses": list(Status)}
        return self.render("runs.html", runs=found[:PAGE], more=len(found) > PAGE, **values)

    def run(self, run_id: int) -> Response:
        view = RunView(self.store, run := self.client.run(run_id))
        base, version = f"/runs/{run.id}", f"{run.status}-{run.epoch}-{run.attempt}"
        return self.render(
            "run.html",
            run=run,
            view=view,
            log="\n".join(self.store.log_tail(run.id, LOG_LINES).splitlines()[-LOG_LINES:]),
            linked=True,
            lacking=None,
            chart=lambda name: _url(f"{base}/charts/{name}", v=version),
            picture=lambda row: _url(f"{base}/image", sample=row["sample"]),
            heat=lambda row: _url(f"{base}/image", sample=row["sample"], heat=row["predicted"]),
            cell=lambda label, predicted: _url(f"{base}/images", label=label, predicted=predicted),
        )

    def chart(self, run_id: int, name: str) -> Response:
        drawn = RunView(self.store, self.client.run(run_id)).chart(name)
        if drawn is None:
            raise HTTPException(404, "This run has no such chart.")
        return Response(drawn, media_type="image/svg+xml", headers={"Cache-Control": "private, max-age=600"})

    def images(self, run_id: int, label: str, predicted: str, page: Page = 1) -> Response:
        view = RunView(self.store, self.client.run(run_id))
        skip = (page - 1) * IMAGES_PER_PAGE
        rows = self.store.predictions(
            run_id, view.split, cell=(label, predicted), order="-confidence", limit=IMAGES_PER_PAGE + 1, offset=skip
        )
        values = {"run": view.run, "split": view.split, "label": label, "predicted": predicted, "page": page}
        return self.render("images.html", rows=rows[:IMAGES_PER_PAGE], more=len(rows) > IMAGES_PER_PAGE, **values)

    def image(self, run_id: int, sample: str, heat: str | None = None) -> Response:
        """A thumbnail, drawn anew. No file is ever sent as it is."""
        run = self.client.run(run_id)
        with self._loading:
            pictures = self._pictures(run.id)
        if (source := pictures.source(sample)) is None:
            raise HTTPException(404, "This run has no such image, or its file has changed.")
        if heat is None:
            return Response(jpeg(pictures.thumbnail(sample)), media_type="image/jpeg")
        with self._computing:
            predictor = self._predictor(run.id, run.finished_at)
            if heat not in predictor.classes:
                raise HTTPException(404, "The model has no such class.")
            return Response(jpeg(predictor.explain(source, heat, THUMBNAIL)), media_type="image/jpeg")

    def report(self, run_id: int) -> Response:
        with self._computing:
            page = self.client.report(run_id)
        return HTMLResponse(page, headers={"Content-Disposition": f'attachment; filename="run-{run_id}.html"'})

    def cancel(self, run_id: int) -> Response:
        if not self.client.run(run_id).finished:
            self.client.cancel(run_id)
        return RedirectResponse(f"/runs/{run_id}", 303)

    async def predict(self, run_id: int, request: Request) -> Response:
        return await run_in_threadpool(self._predict, run_id, *(await uploaded(request))[0])

    def _predict(self, run_id: int, name: str, data: bytes) -> Response:
        with self._computing:
            predictor = self._predictor(run_id, self.client.run(run_id).finished_at)
            rule = predictor.network.info.preprocessing.rule
            shown = pixels_of(name, data, replace(rule, size=THUMBNAIL, channels=3))
            [prediction] = predictor.predict(data, top_k=5)
            images = [inline(jpeg(shown))]
            with suppress(VisionError):  # Not every model has a heat map.
                images.append(inline(jpeg(predictor.explain(data, size=THUMBNAIL))))
        return self.render("answer.html", problem=prediction.error, prediction=prediction, images=images)

    def compare(self, run: Chosen, page: Page = 1) -> Response:
        if not run:
            return self.render("compare.html", comparison=None)
        runs = [self.client.run(run_id) for run_id in sorted(run)]  # Oldest first, so that changes read forwards.
        with self._computing:
            comparison, pictures = compare_and_pair(self.store, self.client.settings, runs, None, "cpu", silent)

        def picture(path: str) -> str | None:
            pixels = pictures.thumbnail(path)
            return None if pixels is None else inline(jpeg(pixels))

        values = {"chosen": sorted(run), "picture": picture, "page": page, "per_page": CHANGES_PER_PAGE}
        return self.render("compare.html", comparison=comparison, **values)

    def compare_chart(self, run: Chosen) -> Response:
        views = [RunView(self.store, self.client.run(run_id)) for run_id in run]
        drawn = plots.render(lambda: plots.curves([(view.run, view.history) for view in views]))
        return Response(drawn, media_type="image/svg+xml")

    def workers(self) -> Response:
        active = self.client.runs(status=[Status.RUNNING, Status.QUEUED], children=True, reverse=True, limit=PAGE)
        return self.render(
            "workers.html",
            workers=self.client.workers(),
            queues=self.store.queues(),
            active=active,
            embedded=self.client.settings.embedded,
        )


def make_app(client: Client) -> FastAPI:
    pages, app = Dashboard(client), FastAPI(openapi_url=None)
    app.state.policy = _POLICY
    for kind in (VisionError, Refusal, RequestValidationError):
        app.add_exception_handler(kind, pages.problem)
    routes: dict[str, Callable[..., Any]] = {
        "GET /": pages.runs,
        "GET /runs/{run_id}": pages.run,
        "GET /runs/{run_id}/charts/{name}": pages.chart,
        "GET /runs/{run_id}/images": pages.images,
        "GET /runs/{run_id}/image": pages.image,
        "GET /runs/{run_id}/report": pages.report,
        "POST /runs/{run_id}/cancel": pages.cancel,
        "POST /runs/{run_id}/predict": pages.predict,
        "GET /compare": pages.compare,
        "GET /compare/chart": pages.compare_chart,
        "GET /workers": pages.workers,
        "GET /health": lambda: {"status": "ok" if client.store.database.revision() else "empty"},
    }
    for route, handler in routes.items():
        method, path = route.split()
        app.add_api_route(path, handler, methods=[method])
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    return app
