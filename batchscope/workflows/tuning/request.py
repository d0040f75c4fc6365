"""Settle what a tune is asked to do, and refuse what it cannot, before anything starts."""

import hashlib
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs

from batchscope.errors import InputError
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.loadgen.workloads.rows import Dataset, Row
from batchscope.loadgen.workloads.sizes import usual_pause_s
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.records.tune import KNOBS, Grid, Tuned
from batchscope.terminal import notify
from batchscope.workflows.plans import LEAST_GAP_S, ROUNDS_AT_LEAST
from batchscope.workflows.sameness import DATASET, Fingerprints, digest, of_files
from batchscope.workflows.scenario import Flags, flag_of, settle
from batchscope.workflows.search import describe_load
from batchscope.workflows.tuning.launch_command import LaunchCommand
from batchscope.workflows.tuning.lists import Lists, parse_grid

_USUAL_BUDGETS = [256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768]
_USUAL_CLIENTS = 100
_ROUNDS = 10  # of requests a client. At a sweep's three, the drain favours some budgets by several percent
_MOST_TRIALS = 1000
_NEED_A_SERVER = """
url protocol stream timeout api_key_env header extra_body ca_file metrics_url server_log driver processes
session_header
""".split()  # noqa: SIM905
_LOAD_FIELDS_ADDED = ("reuse_prompts", "turns", "think_time", "session_header")
_ROW_FIELDS_ADDED = Row.__struct_fields__[Row.__struct_fields__.index("entry") + 1 :]
_SOME_URL = "http://127.0.0.1"  # until a trial has its port


@dataclass(frozen=True, kw_only=True)
class TuneRequest:
    grid: Grid
    load: LoadSettings  # with one level
    dataset: Dataset | None
    engine: EngineSettings | None  # None with a launch command
    command: LaunchCommand | None

    @property
    def trials(self) -> list[Tuned]:
        fixed = {name: getattr(self.engine, name) for name in KNOBS} if self.engine else {}
        points = itertools.product(*self.grid.values())
        return [Tuned.of(fixed | dict(zip(self.grid, point, strict=True))) for point in points]

    def describe_load(self) -> str:
        load = self.load
        level = describe_load(
            load.concurrency[0] if load.concurrency else None,
            load.rate[0] if load.rate else None,
            load.speedup[0] if load.speedup else None,
        )
        if load.dataset:
            return f"{level}, the requests of {Path(load.dataset).name}"
        if load.isl and load.osl:
            return f"{level}, {load.isl} tokens in and {load.osl} out"
        return (
            level + f", {load.isl} tokens in" * bool(load.isl) + f", {load.osl} tokens out" * bool(load.osl)
        )

    def fingerprint(self, profile: object) -> str:
        """A digest, since a command or a header may hold a key. The lists are left out, so they may grow."""
        engine = self.engine and structs.replace(self.engine, **dict.fromkeys(KNOBS))
        rows = self.dataset and [_as_first_stored(row, _ROW_FIELDS_ADDED) for row in self.dataset.rows]
        parts = [_as_first_stored(self.load, _LOAD_FIELDS_ADDED), engine, self.command, profile, rows]
        return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()

    def fingerprints(self, profile: object) -> Fingerprints:
        """The same in parts, so that a difference can be named."""
        stated = msgspec.to_builtins(self.load) | (msgspec.to_builtins(self.engine) or {})
        found = {flag_of(key): digest(x, is_secret=True) for key, x in stated.items() if key not in KNOBS}
        found[DATASET] = digest(self.dataset and self.dataset.rows)
        found["the profile or the model"] = digest(profile)
        found["the launch command"] = digest(self.command, is_secret=True)
        return found | of_files(
            self.command.files if self.command else self.engine.files if self.engine else []
        )


def _as_first_stored(record: msgspec.Struct, added: Iterable[str]) -> dict[str, object]:
    """Stored digests are of records without these fields, so one that is not set is left out."""
    values, unset = msgspec.to_builtins(record), type(record)()
    for name in (name for name in added if getattr(record, name) == getattr(unset, name)):
        del values[name]
    return dict(values)


def settle_tune(
    scenario: Path | None,
    lists: Flags,
    load_flags: Flags,
    engine_flags: Flags,
    launch: str | None,
    values: Lists = (),
) -> TuneRequest:
    grid = parse_grid([*((name, text.split(",")) for name, text in lists.items()), *values])
    if (count := math.prod(map(len, grid.values()))) > _MOST_TRIALS:
        raise InputError(f"These lists make {count:,} trials, and a tune runs at most {_MOST_TRIALS:,}.")
    command, engine = None, None
    if launch is None:
        if other := next((name for name in grid if name not in KNOBS), None):
            raise InputError(
                f"--values fills a place in your server's command: give --launch 'COMMAND {{{other}}}'."
            )
        if given := [flag_of(key) for key in _NEED_A_SERVER if key in load_flags]:
            raise InputError(
                f"{', '.join(given)} would describe your server, which tune must restart for each setting: "
                "give --launch 'COMMAND {max_num_tokens}' too."
            )
        settled = settle(scenario, load_flags, engine_flags)
        load, engine = _for_the_engine(settled.load), settled.engine
        grid = grid or {"max_num_tokens": _USUAL_BUDGETS}
        if engine.stall_after:
            raise InputError("An engine that stalls cannot be tuned. Take stall_after out of the scenario.")
        if engine.device is Device.AUTO:
            engine = structs.replace(engine, device=Device.SIM)
    else:
        if not grid:
            raise InputError("With --launch, give the values to try, as in --values NAME=A,B for its {NAME}.")
        has_port = "{port}" in launch and "url" not in load_flags
        load = settle(
            scenario, load_flags | {"url": _SOME_URL} if has_port else load_flags, engine_flags
        ).load
        load = structs.replace(load, url=None) if has_port else load
        command = LaunchCommand.parse(launch, grid, has_url=bool(load.url))
    dataset = read_dataset(Path(load.dataset)) if load.dataset else None
    for notice in dataset.notices(str(load.dataset), has_osl=load.osl is not None) if dataset else ():
        notify(notice)
    load = _one_level(load, dataset)
    load = with_rounds(load) if command else load
    return TuneRequest(grid=grid, load=load, dataset=dataset, engine=engine, command=command)


def with_rounds(load: LoadSettings) -> LoadSettings:
    if not load.concurrency or load.requests or load.duration_s:
        return load
    return structs.replace(load, requests=_ROUNDS * load.concurrency[0])


def _for_the_engine(load: LoadSettings) -> LoadSettings:
    if load.url:
        raise InputError("The scenario names a server by its url. To tune that server, give --launch too.")
    usual = msgspec.to_builtins(LoadSettings())
    if unused := [key for key in _NEED_A_SERVER if msgspec.to_builtins(load)[key] != usual[key]]:
        notify(f"The scenario's {', '.join(unused)} would need HTTP, and trials run without it: not used.")
    return load


def _one_level(load: LoadSettings, dataset: Dataset | None) -> LoadSettings:
    """All trials get the same requests at the same moments."""
    is_trace = bool(dataset and dataset.rows[0].offset_s is not None)
    if load.speedup and not is_trace:
        raise InputError("--speedup needs a --dataset in which every request has a time.")
    key = next((key for key in ("concurrency", "rate", "speedup") if getattr(load, key)), None)
    if key is None:
        key, levels = ("speedup", (1,)) if is_trace else ("concurrency", (_USUAL_CLIENTS,))
    elif len(levels := getattr(load, key)) > 1:
        notify(f"A tune has one level of load: taking the highest {key}, {max(levels):g}.")
    load = structs.replace(load, **{key: (max(levels),)}, search=None, seed=load.seed or 0)
    if load.concurrency and load.stagger_s is None:
        think_s = usual_pause_s(load, dataset)
        spread_s = min(think_s, (load.duration_s or math.inf) / ROUNDS_AT_LEAST)
        return structs.replace(load, stagger_s=round(max(spread_s, LEAST_GAP_S * load.concurrency[0]), 6))
    return load
