"""The files that a run writes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outrider_services.tools.bench.report import BenchReport, to_json
from outrider_services.tools.errors import CommandError


def check_outputs(json_file: Path | None, plot_file: Path | None, workload: Path | None) -> None:
    """Raises before the run for a path that could not be written after it. It touches no file."""
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg"):
        raise CommandError(f"--plot {plot_file}: the name must end in .png or .svg")
    taken = {workload.resolve()} if workload else set()
    for path in filter(None, (json_file, plot_file)):
        if path.resolve() in taken:
            raise CommandError(f"cannot write {path}: it is already the workload or the other output")
        taken.add(path.resolve())
        try:
            if problem := _why_unwritable(path):
                raise CommandError(f"cannot write {path}: {problem}")
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from None


def write_outputs(report: BenchReport, json_file: Path | None, plot_file: Path | None) -> None:
    with explaining_write_errors():
        if json_file:
            json_file.write_text(to_json(report), encoding="utf-8")
        if plot_file:
            # matplotlib is slow to import, and most runs draw nothing.
            from outrider_services.tools.bench.plot import draw

            draw(report, plot_file)


def write_gain_plot(gains: Sequence[Mapping[str, Any]], path: Path, stages: Sequence[tuple[str, int]] = ()) -> None:
    from outrider_services.tools.bench.gain_plot import draw_gain

    with explaining_write_errors():
        draw_gain(gains, path, stages=stages)


@contextmanager
def explaining_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {error.filename or 'the results'}: {error.strerror}") from None


def _why_unwritable(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    return None if os.access(path if path.exists() else path.parent, os.W_OK) else "permission denied"
