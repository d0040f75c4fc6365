"""Prometheus's saved replies, and Grafana's CSV."""

import contextlib
import json
import random
import re
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest

from batchscope.analysis.formats.metrics.time_series import parse_matchers
from batchscope.errors import InputError
from batchscope.workflows.analyze import analyze
from batchscope.workflows.source_options import SourceOptions, parse_time
from tests.support.fleets import START_S, Pod, series_of, write_panel, write_reply


def full(name="a-0", **options):
    return Pod(name, **options).during(80, 120, running=12, waiting=40, kv=0.99)


@pytest.fixture
def saved(tmp_path):
    def save(series, name="reply.json", write=write_reply, **more):
        with (tmp_path / name).open("w") as stream:
            write(series, stream, **more)
        return tmp_path / name

    return save


def story(analysis):
    return [(x.cause, round((x.start_s - START_S) / 15), x.replicas) for x in analysis.overview.timeline]


def causes(*paths, **options):
    return [finding.cause for finding in analyze(paths, options=SourceOptions.parse(**options)).findings]


@pytest.mark.parametrize("write", [write_reply, write_panel])
def test_an_incident_is_told(saved, write):
    analysis = analyze([saved(series_of(full(), Pod("a-1")), write=write)])
    both = ["a-0", "a-1"]
    assert story(analysis) == [
        ("healthy", 0, both),
        ("kv_pool_exhausted", 80, ["a-0"]),
        ("healthy", 119, both),
    ]
    calm, incident, _ = analysis.overview.timeline
    true_ms = 70 + 40 * 200 * 21.2 / 12
    assert incident.ttft_ms.mean == pytest.approx(true_ms, rel=0.03)
    assert (10e3 < incident.ttft_ms.p50 < incident.ttft_ms.p99 <= 20e3, 60 < calm.ttft_ms.p50 <= 80) == (
        True,
        True,
    )


def test_a_file_for_each_query_gives_the_same(saved):
    series = list(series_of(full(), Pod("a-1"), buckets=False))
    paths = [
        saved([x for x in series if x[0]["__name__"] == name], f"{n}.json")
        for n, name in enumerate({x[0]["__name__"] for x in series})
    ]
    assert story(analyze(paths)) == story(analyze([saved(series)]))


def test_a_counter_reset_is_a_restart_and_no_stall_or_spike(saved):
    analysis = analyze([saved(series_of(Pod("a-0", restarts_at=100), Pod("a-1")))])
    assert [len(log.samples) for log in analysis.logs] == [100, 140, 240]
    assert max(s.output_tokens_per_s or 0 for log in analysis.logs for s in log.samples) < 700
    assert ([x.cause for x in analysis.findings], len(analysis.overview.replicas)) == (["healthy"], 2)


def test_a_gap_is_noted_and_is_not_idleness(saved):
    pods = Pod("a-0", running=40).during(50, 100, is_up=False), Pod("a-1", running=40)
    (finding,) = analyze([saved(series_of(*pods))]).findings
    assert (finding.cause, finding.warnings) == (
        "healthy",
        ["a-0 has no data from 09-21 14:25:35 to 09-21 14:38:20"],
    )


def test_evictions_from_before_the_range_do_not_count(saved):
    series = [(x, t, v + 5000 * ("preempt" in x["__name__"])) for x, t, v in series_of(Pod("a-0", 30))]
    assert causes(saved(series)) == ["healthy"]


def as_queried(pod, step_s, missing=range(0)):
    """Each step gives the last scrape."""
    kept = np.array([at for at in range(pod.points) if at not in missing])
    times_s = np.arange(pod.times_s[0], pod.times_s[-1], step_s)
    last = kept[pod.times_s[kept].searchsorted(times_s, "right") - 1]
    return [(labels, times_s, values[last]) for labels, _, values in pod.series(buckets=False)]


@pytest.mark.parametrize(("step_s", "missing"), [(2, range(0)), (10, range(0)), (15, range(50, 68))])
def test_a_repeated_scrape_is_no_stall(saved, step_s, missing):
    assert causes(saved(as_queried(Pod("a-0"), step_s, missing))) == ["healthy"]


@pytest.mark.parametrize(("first", "last"), [(100, 110), (100, 140), (232, None)])
@pytest.mark.parametrize("step_s", [5, 15])
def test_a_stall_is_one(saved, step_s, first, last):
    pod = Pod("a-0").during(first, last, running=12, slowdown=np.inf)
    assert causes(saved(as_queried(pod, step_s)))[0] == "engine_stalled"


@pytest.mark.parametrize("label", ["pod", "exported_pod", "Hostname", "UUID"])
def test_gpus_go_to_their_own_replica(saved, label):
    own = {"Hostname": "node", "UUID": "UUID"}.get(label)
    pods = [Pod(f"a-{n}", labels={own: f"x-{n}"} if own else {}) for n in range(2)]
    times_s, series = pods[0].times_s, list(series_of(*pods, buckets=False))
    for n, clock_mhz in enumerate((1980, 700, 600)):  # the last is another job's
        labels = {"gpu": "0", label: f"{'x' if own else 'a'}-{n}"}
        clocks = np.where(np.arange(240) < 120, 1980, clock_mhz)
        series += [({"__name__": "DCGM_FI_DEV_SM_CLOCK", **labels}, times_s, clocks)]
        series += [({"__name__": "DCGM_FI_DEV_GPU_UTIL", **labels}, times_s, 0 * clocks + 95)]
    assert story(analyze([saved(series)]))[1:] == [("device_throttled", 120, ["a-1"])]


def panel(columns, stamp, delimiter=",", cell=str):
    pod = full()
    values = {"running": pod.batch, "waiting": pod.waiting, "kv": pod.kv}
    rows = [["Time", *columns]]
    for at, time_s in enumerate(pod.times_s):
        figures = (
            cell(values[name][at]) if name == "kv" else f"{values[name][at]:.0f}" for name in columns.values()
        )
        rows.append([stamp(datetime.fromtimestamp(time_s, UTC)), *figures])
    return "".join(delimiter.join(f'"{each}"' for each in row) + "\r\n" for row in rows)


LEGENDS = {"Num Running": "running", "Num Waiting": "waiting", "GPU Cache Usage": "kv"}
PANELS = {
    "epoch": panel(LEGENDS, lambda time: int(1e3 * time.timestamp())),
    "formatted": panel(LEGENDS, "{:%F %T}".format, cell="{:.1%}".format),
    "percent": panel(LEGENDS, "{:%FT%TZ}".format, cell=lambda share: 100 * share),
    "american": panel(LEGENDS, "{:%m/%d/%Y %I:%M:%S %p}".format),
    "german": "sep=;\r\n"
    + panel(LEGENDS, "{:%d.%m.%Y %T}".format, ";", lambda share: f"{share:.1%}".replace(".", ",")),
    "reordered": "".join(
        ",".join(row.split(",")[::-1]) + "\n" for row in panel(LEGENDS, "{:%F %T}".format).splitlines()
    ),
    "titled": "Scheduler\n\n"
    + panel({name.upper(): x for name, x in LEGENDS.items()}, "{:%F %T}".format, "\t"),
}


@pytest.mark.parametrize("name", PANELS)
def test_a_panel_as_people_save_it(tmp_path, name):
    (tmp_path / "panel.csv").write_text(PANELS[name], "utf-16" if name == "german" else "utf-8-sig")
    analysis = analyze([tmp_path / "panel.csv"])
    assert ([x[:2] for x in story(analysis)][1], analysis.findings[0].server) == (
        ("kv_pool_exhausted", 80),
        "vllm",
    )


def test_panels_whose_legends_are_only_pods(tmp_path):
    for title, name in (("Running requests", "running"), ("Queue size", "waiting"), ("KV cache usage", "kv")):
        (tmp_path / f"{title}-data-2026-09-21 16_00_00.csv").write_text(
            panel({"llm-0": name}, "{:%F %T}".format)
        )
    analysis = analyze([tmp_path])
    assert (analysis.findings[0].cause, analysis.overview.replicas[0].name) == ("kv_pool_exhausted", "llm-0")


@pytest.mark.parametrize(
    "legends",
    [["Running", "Waiting"] * 2, ["Running a", "Waiting a", "Running b", "Waiting b", "Running total"]],
)
def test_repeated_legends_are_replicas_and_a_total_is_none(tmp_path, legends):
    rows = [
        ["Time", *legends],
        *([f"{46_286.5 + n / 1440}", *["8", "40", "9", "0", "17"][: len(legends)]] for n in range(9)),
    ]
    (tmp_path / "panel.csv").write_text("\n".join(map(",".join, rows)))
    overview = analyze([tmp_path / "panel.csv"]).overview
    assert ([row.waiting for row in overview.replicas], overview.timeline[0].start) == (
        [40, 0],
        "09-21 12:00:00",
    )


@pytest.mark.parametrize(
    ("stamps", "start", "is_noted"),
    [
        (("01/02/2026 23:59", "02/02/2026 00:00"), "02-01", False),
        (("01/02/2026 10:00", "01/02/2026 10:01"), "01-02", True),
    ],
)
def test_a_date_that_could_have_its_day_first(tmp_path, stamps, start, is_noted):
    (tmp_path / "panel.csv").write_text("Time,Running,Waiting\n" + "".join(f"{x},8,0\n" for x in stamps))
    analysis = analyze([tmp_path / "panel.csv"])
    assert (analysis.overview.timeline[0].start[:5], bool(analysis.files[0].problems)) == (start, is_noted)


def vector(**metric):
    return json.dumps(
        {
            "status": "success",
            "data": {"resultType": "vector", "result": [{"metric": metric, "value": [START_S, "3"]}]},
        }
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            '{"status":"error","errorType":"bad_data","error":"too many points"}',
            "error: bad_data: too many points",
        ),
        ('{"status":"success","data":{"resultType":"matrix","result":[]}}', "the result is empty"),
        (vector(pod="a"), "have no names"),
        (vector(__name__="node_procs_running"), r"no series \(node_procs_running\) shows"),
        (vector(__name__="vllm:num_requests_running")[:-9], "reply cannot be read"),
        ("Time,Num Running\nyesterday 1,4\n", "is not a date"),
    ],
)
def test_what_gives_nothing_says_why(tmp_path, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=words):
        analyze([tmp_path / "file"])


@pytest.mark.parametrize("form", ["$ curl -s URL\n{}\n$", "```json\n{}\n```", "{0}\n{0}"])
def test_a_pasted_reply(tmp_path, form):
    (tmp_path / "paste").write_text(form.format(vector(__name__="vllm:num_requests_running")))
    assert analyze([tmp_path / "paste"]).overview.replicas[0].running == 3


def test_a_partial_reply_says_so(saved):
    (finding,) = analyze([saved(series_of(Pod("a-0")), warnings=["store b is down"])]).findings
    assert "may be missing" in finding.warnings[0] and finding.warnings[0].endswith("store b is down")


def test_labels_and_times_choose_a_part(saved):
    path = saved(series_of(full(), Pod("a-1"), buckets=False))
    assert causes(path, label=["pod!=a-0"]) == causes(path, until=str(START_S + 1100)) == ["healthy"]
    assert causes(path, label=['{pod=~"a-[0]"}'], since="2026-09-21 16:34+02:00")[0] == "kv_pool_exhausted"
    with pytest.raises(InputError, match="It runs from 2026-09-21 14:13:20"):
        causes(path, until="2026-01-01")


def test_a_labels_value_stays_text():
    (matcher,) = parse_matchers([r'pod="a\"},{b=\\"'])
    assert (matcher.value, str(matcher)) == ('a"},{b=\\', r'pod="a\x22},{b=\x5c"')
    for text in ("pod", 'a=b"} or up', "pod=~(", "1a=b"):
        with pytest.raises(InputError, match="--label"):
            parse_matchers([text])


@pytest.mark.parametrize(
    ("text", "ago_s"),
    [
        ("12h", 43200),
        ("1d6h", 108000),
        ("now-90M", 5400),
        ("2 hours ago", 7200),
        (f"{START_S - 5}000", 5),
        ("2026/09/21 14:13", 20),
    ],
)
def test_times_as_people_type_them(text, ago_s):
    assert parse_time(text, "--since", START_S) == START_S - ago_s


@pytest.mark.parametrize("text", ["12", "soon", "", "99999w", "21/09/2026"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(InputError, match="--since must be"):
        parse_time(text, "--since", START_S)


def test_damaged_series_give_findings_or_a_clear_error(saved, tmp_path):
    series = list(
        series_of(Pod("a-0", 8).during(3, running=9, waiting=30), Pod("a-1", 8, restarts_at=4), buckets=False)
    )
    texts = [saved(series, write=write).read_text() for write in (write_reply, write_panel)]
    draw, with_findings = random.Random(0), 0
    for _ in range(150):
        parts = re.split(r"(\d[\d.]*)", draw.choice(texts))
        for _ in range(draw.randint(1, 12)):
            parts[draw.randrange(1, len(parts), 2)] = draw.choice(
                ["0", "-3", "1e300", "NaN", "+Inf", "9" * 15, "1e-9"]
            )
        (tmp_path / "file").write_text("".join(parts))
        with contextlib.suppress(InputError):
            overview = analyze([tmp_path / "file"]).overview
            json.dumps(
                msgspec.to_builtins([overview.findings, overview.replicas, overview.timeline]),
                allow_nan=False,
            )
            with_findings += 1
    assert with_findings > 50
