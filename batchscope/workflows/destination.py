"""Where a report or a comparison goes, and in what format."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

from batchscope.analysis.report.blocks import Page, Pictures
from batchscope.analysis.report.html import to_html
from batchscope.analysis.report.markdown import to_markdown
from batchscope.errors import InputError
from batchscope.records.choices import ReportFormat

SUFFIXES = {
    ".html": ReportFormat.HTML,
    ".ipynb": ReportFormat.NOTEBOOK,
    ".md": ReportFormat.MARKDOWN,
    ".csv": ReportFormat.CSV,
    ".json": ReportFormat.PERFETTO,
}
_SPELLINGS = {".htm": ".html", ".markdown": ".md"}
_STORED = {
    "run.json": (
        "run.json",
        "findings.json",
        "server.json",
        "levels.jsonl",
        "requests.jsonl",
        "unfinished.jsonl",
        "iterations.jsonl",
    ),
    "tune.json": ("tune.json", "result.json", "trials.jsonl", "verified.jsonl"),
}


@dataclass(frozen=True)
class Destination:
    path: Path | None  # None is stdout
    format: ReportFormat

    @classmethod
    def choose(
        cls, out: Path, stated: ReportFormat | None, allowed: Sequence[ReportFormat] = tuple(ReportFormat)
    ) -> Self:
        if str(out) == "-":
            return cls(None, stated or ReportFormat.MARKDOWN)
        suffix = out.suffix.lower()
        chosen = stated or SUFFIXES.get(_SPELLINGS.get(suffix, suffix))
        if out.is_dir() or chosen is None or chosen not in allowed:
            known = ", ".join(suffix for suffix, each in SUFFIXES.items() if each in allowed)
            raise InputError(f"Cannot write {out}: name a file that ends in one of {known}.")
        if any(out.name in names and out.with_name(sign).exists() for sign, names in _STORED.items()):
            raise InputError(f"{out} is part of a stored run. Choose another name.")
        return cls(out, chosen)

    def refuse_if_among(self, inputs: Iterable[str | Path]) -> None:
        for name in inputs:
            with contextlib.suppress(OSError, ValueError):
                if self.path and self.path.samefile(name):
                    raise InputError(f"{self.path} is one of the inputs. Choose another name.")

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """A file is replaced only once its successor is whole."""
        if self.path is None:
            yield sys.stdout
            return
        target = self.path.resolve()
        is_replaced = target.is_file() or not target.exists()  # a pipe or a device is written to
        draft = target.with_name(f".{os.getpid()}.part") if is_replaced else self.path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8", errors="replace", newline="") as stream:
                yield stream
            if is_replaced:
                draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from error
        finally:
            if is_replaced:
                with contextlib.suppress(OSError):
                    draft.unlink()

    def write_page(self, page: Page) -> None:
        """Markdown's figures go in a folder beside it."""
        with self.open() as stream:
            if self.format is ReportFormat.HTML:
                stream.write(to_html(page))
                return
            folder = self.path and self.path.with_name(f"{self.path.stem}_figures")
            for block in page.blocks:
                if folder and isinstance(block, Pictures):
                    folder.mkdir(exist_ok=True)
                    for name, chart in block.charts.items():
                        (folder / f"{name}.png").write_bytes(chart.encode("png"))
            stream.write(to_markdown(page, folder.name if folder else None))
