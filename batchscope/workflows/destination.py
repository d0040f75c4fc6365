"""Where a report or a comparison goes, and in what format."""

import contextlib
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
from batchscope.records.output_file import refuse_if_stored, replacing

SUFFIXES = {
    ".html": ReportFormat.HTML,
    ".ipynb": ReportFormat.NOTEBOOK,
    ".md": ReportFormat.MARKDOWN,
    ".csv": ReportFormat.CSV,
    ".json": ReportFormat.PERFETTO,
}
_SPELLINGS = {".htm": ".html", ".markdown": ".md"}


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
        refuse_if_stored(out)
        return cls(out, chosen)

    def refuse_if_among(self, inputs: Iterable[str | Path]) -> None:
        for name in inputs:
            with contextlib.suppress(OSError, ValueError):
                if self.path and self.path.samefile(name):
                    raise InputError(f"{self.path} is one of the inputs. Choose another name.")

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        if self.path is None:
            yield sys.stdout
            return
        with replacing(self.path) as draft:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8", errors="replace", newline="") as stream:
                yield stream

    def write_page(self, page: Page) -> None:
        """Markdown's figures go in a folder beside it, and replace the earlier ones once all is written."""
        with contextlib.ExitStack() as figures, self.open() as stream:
            if self.format is ReportFormat.HTML:
                stream.write(to_html(page))
                return
            folder = self.path and self.path.with_name(f"{self.path.stem}_figures")
            for block in page.blocks:
                if folder and isinstance(block, Pictures):
                    folder.mkdir(exist_ok=True)
                    for name, chart in block.charts.items():
                        draft = figures.enter_context(replacing(folder / f"{name}.png"))
                        draft.write_bytes(chart.encode("png"))
            stream.write(to_markdown(page, folder.name if folder else None))
