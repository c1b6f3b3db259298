"""The images that a run was scored on, found again by their content."""

from dataclasses import dataclass
from typing import Any

from vision_cli.data import decode, manifest
from vision_cli.data.cache import Cache
from vision_cli.data.catalog import scan_again
from vision_cli.data.progress import silent
from vision_cli.errors import VisionError, storable
from vision_cli.settings import Settings
from vision_cli.spec import DataSpec, data_spec_of
from vision_cli.store.queries import Store
from vision_cli.store.records import Run

THUMBNAIL = 160


@dataclass(frozen=True)
class Pictures:
    """Gives out only files that are in the run's sample list, and only while their content is the same."""

    images: dict[str, tuple[Any, int]]
    value_range: tuple[float, float] | None

    def source(self, sample: str) -> decode.Source | None:
        try:
            image, digest = self.images[sample]
            source = decode.read(image)
        except KeyError, decode.Unreadable:
            return None
        return source if decode.digest_of(source) == digest else None

    def thumbnail(self, sample: str) -> decode.Pixels | None:
        source = self.source(sample)
        return None if source is None else decode.decode(source, decode.DecodeRule(THUMBNAIL, 3, self.value_range))


def pictures_of(store: Store, settings: Settings, run: Run) -> Pictures:
    """Raises VisionError if the data cannot be reached from here."""
    owner, path = store.run(run.trained_by), store.read_row(run.trained_by).manifest
    if path is None:
        raise VisionError(f"Run {run.id} has not read its data yet.")
    catalog = scan_again(data_spec_of(owner.config), DataSpec(), Cache(settings), silent)
    by_digest = dict(zip(catalog.digests.tolist(), catalog.images.tolist(), strict=True))
    pinned = ((storable(row.id), int(row.digest, 16)) for row in manifest.loads(store.artifacts.read(path)))
    return Pictures(
        {name: (by_digest[digest], digest) for name, digest in pinned if digest in by_digest}, catalog.value_range
    )
