"""A report as an executed notebook. Its code calls the public API, for a reader to change and rerun."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchscope.analysis.report import page
from batchscope.analysis.report.blocks import Block, Heading, Page
from batchscope.analysis.report.charts import KINDS
from batchscope.analysis.report.markdown import to_fragment, to_markdown
from batchscope.analysis.report.rows import available
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.report.verdict import opening
from batchscope.errors import InputError
from batchscope.extras import install_command

_CELL_TIMEOUT_S = 1800


def to_notebook(
    subject: Subject, charts: page.Charts, paths: list[str], keywords: Mapping[str, object], folder: Path
) -> str:
    """`paths` are relative to `folder`, where the notebook will be."""
    try:
        import ipykernel  # noqa: F401
        import nbformat
        from jupyter_client.kernelspec import KernelSpecManager
        from jupyter_client.manager import AsyncKernelManager
        from nbclient import NotebookClient
        from nbclient.exceptions import CellExecutionError
    except ImportError as error:
        raise InputError(f"A notebook needs Jupyter's parts. Run: {install_command('notebook')}") from error

    v4: Any = nbformat.v4
    cells = [
        v4.new_code_cell(text) if is_code else v4.new_markdown_cell(text)
        for is_code, text in _cells(subject, charts, paths, keywords)
    ]
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = v4.new_notebook(cells=cells, metadata={"kernelspec": spec})
    with tempfile.TemporaryDirectory() as private:
        # With no folders to look in, the kernel is this very Python, which has batchscope.
        manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        if os.name == "posix":  # so that it opens no port
            manager.transport, manager.ip = "ipc", str(Path(private, "kernel"))
        client = NotebookClient(notebook, manager, timeout=_CELL_TIMEOUT_S, record_timing=False)
        try:
            client.execute(cwd=str(folder), cleanup_kc=True)
        except CellExecutionError as error:
            raise InputError(f"The notebook failed as it ran: {error.ename}: {error.evalue}") from error
    return str(v4.writes(notebook)) + "\n"


def _cells(
    subject: Subject, charts: page.Charts, paths: list[str], keywords: Mapping[str, object]
) -> list[tuple[bool, str]]:
    def prose(blocks: list[Block]) -> list[tuple[bool, str]]:
        return [(False, to_fragment(blocks))] if blocks else []

    # ascii() makes a literal of any name, with no line break for a magic to follow.
    arguments = [*map(ascii, paths), *(f"{name}={value!a}" for name, value in keywords.items() if value)]
    cells = [
        (False, to_markdown(Page(page.title(subject), opening(subject)), None).rstrip()),
        (True, f"import batchscope\n\nrun = batchscope.analyze({', '.join(arguments)})"),
    ]
    for name, some in charts.items():
        cells += prose([Heading(KINDS[name].title)] if some else [])
        cells += [(True, f'run.figure("{name}"{f", {index}" * bool(index)})') for index in range(len(some))]
    cells += prose(page.tables(subject) + page.missing(subject, charts) + page.background(subject))
    if names := available(subject):
        frames = ", ".join(f"`run.{name}`" for name in names)
        shown = f'run.{names[0]}.select_dtypes(["number", "bool"]).head(20)'
        cells += [(False, f"## The data\n\nAs pandas frames: {frames}."), (True, shown)]
    return cells
