"""Drawing a sweep's plot takes longer than a short sweep does."""

from types import SimpleNamespace

# Stands for the module batchscope.analysis.report.figures.throughput.
NO_PLOT = SimpleNamespace(draw=lambda *_: SimpleNamespace(encode=lambda _: b""))
