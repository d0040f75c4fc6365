"""A comparison's figures."""

from batchscope.analysis.compare.changes import readings
from batchscope.analysis.compare.like_load import IN_FLIGHT, SERVED
from batchscope.analysis.report.figures import overlay
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import load_of

_LOAD_NAMES = {
    "clients": "Clients",
    "req/s": "Requests a second",
    "x speed": "Speed of the replay",
    IN_FLIGHT: "Requests in flight",
    SERVED: "Output tokens/s",
}


def draw_all(runs: list[Subject]) -> dict[str, Chart]:
    """Of the kind of load that the first run with levels has."""
    whole_run = len({run.tool for run in runs}) > 1
    every = {run.name + " (simulated)" * run.simulated: readings(run, whole_run=whole_run) for run in runs}
    kind = next((load.kind for found in every.values() for load in found), None)
    guessed = [run.name for run in runs if any(level.output_tokens_estimated for level in run.levels)]
    notes = [f"Token counts are estimated in {', '.join(guessed)}." * bool(guessed)]
    notes += [
        f"Over 10% failed in {run.name} at {load_of(x)}." for run in runs for x in run.levels if x.is_failing
    ][:3]

    def lines(metric: str) -> overlay.Lines:
        return {
            name: [
                overlay.Dot(load.amount, reading.value, reading.ci95 or 0, reading.valid)
                for load, some in found.items()
                if load.kind == kind and (reading := some.get(metric))
            ]
            for name, found in every.items()
        }

    charts = {}
    if kind and (peaks := [max(dot.value for dot in dots) for dots in lines("throughput").values() if dots]):
        title = f"Throughput peaks at {' and '.join(map(amount, peaks))} tokens/s"
        if len(peaks) > 2:
            title = f"Throughput peaks between {amount(min(peaks))} and {amount(max(peaks))} tokens/s"
        panel = {"Output tokens/s": lines("throughput")}
        charts["throughput"] = overlay.draw(title, _LOAD_NAMES[kind], panel, notes, is_log=False)
    panels = {"Time to first token, ms": lines("ttft"), "Between tokens, ms": lines("itl")}
    if kind and (panels := {name: each for name, each in panels.items() if any(each.values())}):
        title = "The mean waits for the first token, and between tokens"
        charts["latency"] = overlay.draw(title, _LOAD_NAMES[kind], panels, notes, is_log=True)
    return charts
