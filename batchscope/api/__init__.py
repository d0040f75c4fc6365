"""The Python API. Import its names from `batchscope`."""

from batchscope.api.comparison import Comparison, compare
from batchscope.api.finding import Finding
from batchscope.api.functions import analyze, load, sweep, tune
from batchscope.api.planning import Plan, plan
from batchscope.api.run import Run

__all__ = ["Comparison", "Finding", "Plan", "Run", "analyze", "compare", "load", "plan", "sweep", "tune"]
