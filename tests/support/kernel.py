"""An IPython extension that puts a notebook's sweeps on the virtual clock."""

import contextlib
import io

from batchscope.workflows import sweep as workflow
from tests.support.in_process import on_virtual_clock


def load_ipython_extension(_):
    sweep = workflow.sweep

    def on_clock(*arguments, **options):
        # The kernel's streams wait for a thread that is not on the clock.
        with contextlib.redirect_stderr(io.StringIO()), on_virtual_clock():
            return sweep(*arguments, **options)

    workflow.sweep = on_clock
