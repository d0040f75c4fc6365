"""Where a report or a comparison goes, and in what format."""

import contextlib
import csv
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

from batchscope.analysis.report import trace
from batchscope.analysis.report.blocks import Page, Pictures
from batchscope.analysis.report.html import to_html
from batchscope.analysis.report.markdown import to_markdown
from batchscope.errors import InputError
from batchscope.records.choices import ReportFormat
from batchscope.records.output_file import refuse_if_foreign, refuse_if_input, refuse_if_stored, replacing

SUFFIXES = {
    ".html": ReportFormat.HTML,
    ".ipynb": ReportFormat.NOTEBOOK,
    ".md": ReportFormat.MARKDOWN,
    ".csv": ReportFormat.CSV,
    ".json": ReportFormat.PERFETTO,
}
_SPELLINGS = {".htm": ".html", ".markdown": ".md"}
_SEAL = "<!-- batchscope {:08x} -->\n"  # people edit Markdown, so it ends with a checksum


def _is_sealed(data: bytes) -> bool:
    text, seal = data[: -len(_SEAL.format(0))], data[-len(_SEAL.format(0)) :]
    return seal == _SEAL.format(zlib.crc32(text)).encode()


_TABLE_HEADERS = (
    rb"concurrency,rate,speedup,valid,.*,curve",
    rb"max_num_tokens,max_batch_size,.*,output_tokens_per_s_high",
    rb"level,client,start_s,end_s,send_delay_ms,.*,simulated(,conversation,.*,first_answer_ms)?",
    rb"level,conversation,first_turn,.*,simulated",
    rb"name,sources,phase,running,.*,settings,causes",
    rb"iteration,start_s,step_ms,device_ms,.*,simulated",
    rb"source,engine,line,iteration,.*,simulated",
    rb"run,load,load_unit,metric,.*,simulated,estimated",
)


def _is_table(head: bytes) -> bool:
    """With one of our headers, and no row of another width. The head may end in mid-row."""
    rows = csv.reader(head.decode(errors="replace").split("\n")[:-1])
    has_header = re.match(b"(%b)\n" % b"|".join(_TABLE_HEADERS), head)
    return bool(has_header) and len(set(map(len, rows))) == 1


_IS_OURS: dict[ReportFormat, Callable[[bytes], object]] = {
    ReportFormat.HTML: re.compile(rb"(?s)\s*<!doctype html>.{,8000}\n\.batchscope \.card ").match,
    ReportFormat.MARKDOWN: _is_sealed,
    ReportFormat.CSV: _is_table,
    ReportFormat.PERFETTO: lambda head: head.startswith(trace.OPENING.encode()),
    ReportFormat.NOTEBOOK: lambda _: False,  # it is made to be changed
}


@dataclass(frozen=True)
class Destination:
    path: Path | None  # None is stdout
    format: ReportFormat
    replaces: bool  # even a file that is not an earlier report

    @classmethod
    def choose(
        cls,
        out: Path,
        stated: ReportFormat | None,
        allowed: Sequence[ReportFormat] = tuple(ReportFormat),
        *,
        replace: bool,
    ) -> Self:
        if str(out) == "-":
            return cls(None, stated or ReportFormat.MARKDOWN, replace)
        suffix = out.suffix.lower()
        chosen = stated or SUFFIXES.get(_SPELLINGS.get(suffix, suffix))
        if out.is_dir() or chosen is None or chosen not in allowed:
            known = ", ".join(suffix for suffix, each in SUFFIXES.items() if each in allowed)
            raise InputError(f"Cannot write {out}: name a file that ends in one of {known}.")
        refuse_if_stored(out)
        return cls(out, chosen, replace)

    def check_beside_json(self, as_json: bool) -> None:
        if as_json and self.path is None:
            raise InputError("--json and --out - would both write to stdout.")

    def check(self, inputs: Sequence[str | Path]) -> None:
        """Raises if writing would lose anything. A file in an input folder is judged once that is read."""
        if self.path:
            refuse_if_input(self.path, inputs)
            real = os.path.realpath(self.path)
            is_within = any(real.startswith(os.path.realpath(name) + os.sep) for name in inputs)
            if not (self.replaces or is_within):
                refuse_if_foreign(self.path, _IS_OURS[self.format])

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
                        if not self.replaces:
                            refuse_if_foreign(folder / f"{name}.png", chart.is_ours)
                        draft = figures.enter_context(replacing(folder / f"{name}.png"))
                        draft.write_bytes(chart.encode("png"))
            text = to_markdown(page, folder.name if folder else None)
            seal = _SEAL.format(zlib.crc32(f"{text}\n".encode(errors="replace")))
            stream.write(f"{text}\n{seal}" if self.path else text)
