"""Writing label tables, and reading back what they give."""

from support.engine import listing

NAMES = [f"images/{n:03}.png" for n in range(6)]


def table(folder, text, name="labels.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def labels(path, **options):
    return {name: label for name, (label, _) in listing(path, dataset_options=options).items()}
