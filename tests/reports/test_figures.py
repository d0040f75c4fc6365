"""What the figures show, read from matplotlib's objects."""

import re
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec import structs

import batchscope
from batchscope.analysis.evidence.input_file import read_input_file
from batchscope.analysis.formats import blocks, collector
from batchscope.analysis.report.figures import waterfall
from batchscope.analysis.report.figures.style import finish, is_queued, new_chart
from batchscope.analysis.servers import builtin_bulk
from batchscope.analysis.stats.tally import Tally
from batchscope.engine.iteration_log import triton_line
from batchscope.records.run_folder import RunFolder
from tests.reports.support import faults_of, texts
from tests.support import lines
from tests.support.in_process import on_virtual_clock
from tests.support.levels import record
from tests.support.records import level

OF_A_SWEEP = ["throughput", "latency", "speed", "activity", "waterfall"]


def line(axes, label):
    (found,) = (each for each in axes.lines if each.get_label() == label)
    return found


def test_throughput_stands_beside_ideal_scaling_and_the_prediction(starved):
    run = batchscope.load(starved)
    figure, levels = run.figure("throughput"), run.levels
    axes = figure.axes[0]
    assert list(line(axes, "simulated").get_ydata()) == list(levels.output_tokens_per_s)
    right, top = line(axes, "ideal scaling").get_xydata()[1]
    assert top / right == pytest.approx(levels.output_tokens_per_s[0] / 2)
    (band,) = (each for each in axes.collections if each.get_label() == "after the fix (estimated)")
    predicted = run.findings[0].predicted_gain.output_tokens_per_s
    at_16 = {y for x, y in band.get_paths()[0].vertices if x == 16}
    assert at_16 == {predicted.low, predicted.high}
    (shade,) = axes.patches
    assert (shade.get_label(), shade.get_x()) == ("kv_pool_exhausted binds", levels.effective_batch[1])


def test_the_limit_and_the_slo_are_marked_only_where_they_hold(starved, fixed):
    held, free = batchscope.load(starved), batchscope.load(fixed)
    for kind in OF_A_SWEEP[:-1]:
        assert "kv_pool_exhausted binds" in texts(held.figure(kind))
        assert "kv_pool_exhausted" not in texts(free.figure(kind))
    assert [line(axes, "SLO").get_ydata()[0] for axes in held.figure("latency").axes] == [100, 50]
    assert line(held.figure("speed").axes[0], "the SLO's least speed").get_xdata()[0] == 20


@pytest.mark.parametrize("kind", OF_A_SWEEP)
def test_simulated_estimated_and_invalid_levels_are_marked(kind, fixed, copy_of):
    plain = texts(batchscope.load(fixed).figure(kind)).lower()
    assert "simulated" in plain
    assert "invalid" not in plain
    assert "counts are estimated" not in plain
    audit = {"problems": ["too few connections"]}
    flawed = copy_of(
        fixed, "flawed", level=lambda x: x | {"valid": False, "audit": audit, "output_tokens_estimated": True}
    )
    marked = texts(batchscope.load(flawed).figure(kind)).lower()
    assert "invalid" in marked
    assert ("counts are estimated" in marked) == (kind != "activity")  # which has the server's counts alone


def test_failing_levels_open_loops_and_one_token_replies_show_as_such(fixed, copy_of):
    failing = batchscope.load(copy_of(fixed, "failing", level=lambda x: x | {"failed": 100}))
    assert all("over 10% failed" in texts(failing.figure(kind)) for kind in OF_A_SWEEP[:3])
    paced = batchscope.load(
        copy_of(fixed, "paced", level=lambda x: x | {"rate": x["concurrency"] * 2.5, "itl_ms": {}})
    )
    assert all("From the left: 5, 40 req/s." in texts(paced.figure(kind)) for kind in OF_A_SWEEP[:2])
    assert len(paced.figure("latency").axes) == 1


def test_a_tunes_figure_and_a_comparisons_are_marked_too(tuned, starved, fixed, copy_of):
    assert "Simulated. The profile is an estimate." in texts(batchscope.load(tuned).figure("tuning"))
    flawed = copy_of(
        fixed, "_$flawed$", level=lambda x: x | {"valid": False, "audit": {"problems": ["late"]}}
    )
    for kind in ("throughput", "latency"):
        figure = batchscope.compare(starved, flawed, names=["starved", flawed.name]).figure(kind)
        assert all(
            words in texts(figure) for words in ("starved (simulated)", "_$flawed$ (simulated)", "invalid")
        )


def test_a_users_speed_is_a_share_of_the_total(starved, copy_of):
    """With four of 16 running, a begun reply runs about four times as fast as its user is served."""
    run = batchscope.load(copy_of(starved, "unbounded", level=lambda x: x | {"goodput": None}))
    figure = run.figure("speed")
    total, clients, each = (float(x.replace(",", "")) for x in re.findall(r"\d[\d,.]*", figure.title))
    assert (total, clients) == (round(run.levels.output_tokens_per_s[1]), 16)
    assert each == pytest.approx(total / clients, rel=0.25)
    assert line(figure.axes[0], "waits included").get_xdata()[1] == pytest.approx(each, rel=0.01)
    assert line(figure.axes[0], "once the reply has begun").get_xdata()[1] > 2.5 * each


def test_a_figure_spells_out_the_abbreviation_in_its_title():
    chart, _ = new_chart("It meets the SLO")
    assert "Estimated. SLO: service-level objective." in texts(finish(chart, ["Estimated."]))


def test_clients_that_pause_are_not_marked_as_held_back():
    assert is_queued(structs.replace(level(16, 100), effective_batch=4))
    assert not is_queued(structs.replace(level(16, 100), effective_batch=4, thinking=11.8))


def test_no_word_of_a_figure_is_cut_or_covered(starved, tuned, hostile):
    both, load = batchscope.analyze(starved, tuned), {"concurrency": 2, "requests": 2, "osl": 2}
    names = [f"{n}-{'WIDE-' * 14}-{n}" for n in range(8)]
    crowded = batchscope.compare(hostile, *[starved] * 7, names=names).figure("latency")
    policies = ["guaranteed_no_evict", "static_batch"]
    long_legend = batchscope.tune(
        max_num_tokens=[64, 128],
        max_batch_size=[1, 2],
        max_kv_tokens=[100_000, 200_000],
        policy=policies,
        **load,
    )
    many_ticks = batchscope.tune(max_kv_tokens=range(100_000, 108_000, 1000), **load).figure("tuning")
    plans = [
        batchscope.plan(model="Qwen3-32B", gpu="h100", **x) for x in ({}, {"rate": 900, "slo": "ttft=1s"})
    ]
    for figure in (
        *map(both.figure, [*OF_A_SWEEP, "tuning"]),
        *(plan.figure() for plan in plans),
        long_legend.figure("tuning"),
        many_ticks,
        crowded,
    ):
        assert faults_of(figure) == [], figure.title
    assert all(name in texts(crowded).replace(" ", "") for name in names)
    assert len(many_ticks.axes[0].get_xticklabels()) == 8


def test_replicas_whose_names_differ_only_at_the_start_keep_their_labels():
    names = [f"{n}-of-the-fleet-in-the-west.log" for n in "abc"]
    for name in names:
        Path(name).write_text("\n".join(lines.vllm_run(*[(8, 2, 10)] * 6)) + "\n")
    figure = batchscope.analyze(*names).figure("replicas")
    assert [each.get_text()[0] for each in figure.axes[0].get_yticklabels()] == list("abc")
    assert faults_of(figure) == []


def long_log(folder, form, count=12_000, waiting=lambda _: 3):
    steps = [step for step in RunFolder(folder).iter_iterations() if step.scheduled_requests == 4]
    with Path("long.log").open("w") as file:
        for n in range(count):
            step = structs.replace(steps[n % len(steps)], iteration=n, start_s=1.7e9 + n / 50)
            step = structs.replace(step, active_requests=4 + waiting(n), waiting_requests=waiting(n))
            file.write((triton_line(step) if form == "triton" else msgspec.json.encode(step).decode()) + "\n")
    return Path("long.log")


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(collector, "MOST_SAMPLES", 1000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 17)


@pytest.mark.parametrize("form", ["own", "triton"])
@pytest.mark.parametrize("spike_at", [100, 7777])
def test_one_steps_spike_survives_thinning(form, spike_at, starved, small_limits):
    run = batchscope.analyze(long_log(starved, form, waiting=lambda n: 900 if n == spike_at else 3))
    assert run.samples.waiting.max() < 900
    bands = [each.get_paths()[0].vertices for each in run.figure("activity").axes[0].collections[:3]]
    seconds, most = np.concatenate(bands)[np.concatenate(bands)[:, 1].argmax()]
    assert most == 904
    assert seconds == pytest.approx(spike_at / 50, abs=3)


def test_our_log_reads_the_same_in_bulk_as_by_line(starved, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    path = long_log(starved, "own", count=1500)
    later = path.read_bytes().replace(b'"start_s":17', b'"start_s":18')
    path.write_bytes(path.read_bytes() + later)  # a restart, in the middle of a block
    taken, add_steps = [], builtin_bulk.add_steps
    monkeypatch.setattr(builtin_bulk, "add_steps", lambda *given: taken.append(add_steps(*given)))
    quick = read_input_file(path)
    monkeypatch.setattr(builtin_bulk, "decode_block", lambda _: None)
    slow = read_input_file(path)
    assert len(taken) > 10
    assert (quick.logs, quick.lines_read, quick.lines_skipped) == (slow.logs, 3000, 0)


@pytest.mark.parametrize(
    ("old", "new", "is_bulk"),
    [
        (b"", b"", True),
        (b'"kv_blocks_reserved"', b'"unknown"', True),
        (b'"paused_requests":0', b'"paused_requests":-1', False),
        (b'"paused_requests":0', b'"paused_requests":1' + b"0" * 17, False),
    ],
)
def test_the_steps_after_a_header_are_read_in_bulk_unless_damaged(old, new, is_bulk, starved, monkeypatch):
    path, header = long_log(starved, "own", count=200), (starved / "iterations.jsonl").read_bytes()
    steps = path.read_bytes().replace(old, new)
    path.write_bytes(header[: header.index(b"\n") + 1] + steps)
    taken, add_steps = [], builtin_bulk.add_steps
    monkeypatch.setattr(builtin_bulk, "add_steps", lambda *given: taken.append(add_steps(*given)))
    quick = read_input_file(path)
    monkeypatch.setattr(builtin_bulk, "decode_block", lambda _: None)
    assert (bool(taken), quick.logs, quick.lines_read) == (is_bulk, read_input_file(path).logs, 201)


def test_a_long_levels_waterfall_lines_its_bars_up_and_keeps_the_slowest():
    records = [record(n % 4, n * 0.1, [3000 if n == 1234 else 50, 4000]) for n in range(2000)]
    tally = Tally()
    for each in records:
        tally.add(each)
    waits, _ = waterfall.draw(tally.columns(), level(4, 100)).axes[0].containers
    assert {bar.get_x() for bar in waits} == {0}
    assert len(waits) < 100
    assert max(bar.get_width() for bar in waits) == pytest.approx(3)


def test_a_periodic_load_shows_its_true_mean_after_thinning(starved, small_limits):
    """It repeats as often as a burst is kept, so the bursts alone see only its busy half."""
    path = long_log(starved, "own", waiting=lambda n: 100 * (n % 128 < 64))
    run = batchscope.analyze(path)
    assert run.samples.waiting.mean() == 100
    assert np.mean(line(run.figure("activity").axes[0], "waiting").get_ydata()) == pytest.approx(50, abs=5)


def test_clients_that_pause_are_not_drawn_as_a_batch_that_falls_short():
    with on_virtual_clock():
        run = batchscope.sweep(
            device="sim", concurrency=8, turns=6, isl=1500, osl=16, think_time=1, out="run"
        )
    clients, ideal = line(run.figure("throughput").axes[1], "ideal scaling").get_xydata()[-1]
    assert (clients, ideal) == (8, pytest.approx(run.levels.effective_batch[0], abs=0.2))
    assert "1 of 1 active" in texts(run.figure("activity"))

    # The warm-up is busier than the level that the words are about.
    axes = run.figure("activity").axes[0]
    marks = [(x.get_x(), x.get_x() + x.get_width()) for x in axes.patches if "not judged" in x.get_label()]
    points = line(axes, "active").get_xydata()
    judged = [active for at, active in points if not any(left <= at <= right for left, right in marks)]
    assert 0 < max(judged) < 4 < points[:, 1].max()

    axes = run.figure("throughput").axes[0]
    top = run.levels.output_tokens_per_s[0] + run.levels.output_tokens_per_s_ci95[0]
    assert axes.texts[0].xy[1] == top < axes.get_ylim()[1] / 1.1
