"""Go on with a sweep that ended early, and refuse to mix two different ones in a folder."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from batchscope.analysis.curve import load_of
from batchscope.errors import InputError
from batchscope.loadgen.secrecy import HIDDEN, without_secrets
from batchscope.records import stored
from batchscope.records.run_folder import Manifest, RunFolder
from batchscope.records.server_log import ServerKind
from batchscope.records.settings import LoadSettings, Scenario
from batchscope.workflows.analyze import is_unfinished
from batchscope.workflows.scenario import LEVEL_KEYS, Flags, flag_of, settle

# They say how the server is reached, and do not change what is measured.
_MAY_CHANGE = {
    *("url", "timeout", "stall_timeout", "api_key_env", "header", "ca_file", "metrics_url", "server_log"),
    *("driver", "processes", *LEVEL_KEYS),
}
_CHOSEN = ("protocol", "model", "isl", "osl")  # by the first start, where the user left them out


def settle_sweep(
    path: Path | None, load_flags: Flags, engine_flags: Flags, out: Path | None, *, resume: bool
) -> tuple[Scenario, Path | None]:
    """The settings, and the folder. One that holds no run yet is begun, so that a command can be retried."""
    if resume and (run := RunFolder(out := out or _newest_unfinished())).exists():
        return _settle_resumed(run, path, load_flags, engine_flags), out
    return settle(path, load_flags, engine_flags), out


def _newest_unfinished() -> Path:
    for found in sorted(stored.RUNS.glob("*/run.json"), reverse=True):
        run = RunFolder(found.parent)
        try:
            if is_unfinished(run, run.read_manifest().load, run.read_levels()):
                return run.path
        except (InputError, OSError):  # a damaged one is no obstacle to the others
            continue
    raise InputError(f"There is no unfinished sweep under {stored.RUNS}/. Give its folder: --resume FOLDER.")


def _settle_resumed(run: RunFolder, path: Path | None, load_flags: Flags, engine_flags: Flags) -> Scenario:
    """The run's own settings stand where no file or flag gives any."""
    manifest, folder = run.read_manifest(), run.path
    was = manifest.load if manifest.load.url else structs.replace(manifest.load, model=None)
    base = Scenario(description=manifest.description, load=structs.replace(was, header=()))
    base = structs.replace(base, engine=manifest.engine or base.engine)
    scenario = settle(path, load_flags, engine_flags, base)
    load = scenario.load
    left_out = _CHOSEN + (() if any(getattr(load, key) for key in LEVEL_KEYS) else LEVEL_KEYS)
    load = structs.replace(load, **{key: getattr(was, key) for key in left_out if getattr(load, key) is None})

    if bool(load.url) != bool(was.url):
        raise InputError(f"{folder} is a run of {was.url or 'the built-in engine'}. Give a new --out.")
    _check_same(folder, was, without_secrets(load))
    if manifest.engine:
        _check_same(folder, manifest.engine, scenario.engine)
    if was.header and not load.header:
        names = ", ".join(header.partition(":")[0] for header in was.header)
        raise InputError(f"Headers are not stored. Give them again with --header: {names}.")
    if HIDDEN in str(load.extra_body):
        raise InputError("--extra-body held a secret, which is not stored. Give it again.")
    _check_levels(run, was, load)
    return structs.replace(scenario, load=load)


def resumed_manifest(earlier: Manifest, now: Manifest, folder: Path) -> Manifest:
    """What was asked for is the same. This checks what answers."""
    before, after = _identity(earlier), _identity(now)
    if name := next((name for name in before if before[name] != after[name]), None):
        change = f"its {name} was {before[name]}, and is now {after[name]}"
        raise InputError(f"{folder} is of another server: {change}. Give a new --out.")
    return structs.replace(earlier, load=now.load, resumed=(*earlier.resumed, now.created))


def _identity(manifest: Manifest) -> dict[str, Any]:
    info = manifest.engine_info
    names = ("model", "device_name", "dtype", "quant", "max_num_tokens", "max_batch_size", "policy")
    # Without a cap the pool follows the memory that is free, and so differs a little at each start.
    is_capped = info and info.memory.kv_blocks < info.memory.kv_blocks_uncapped
    cap = info.memory.kv_blocks * info.tokens_per_block if info and is_capped else None
    kind = ServerKind.BATCHSCOPE if info else manifest.server
    return {"kind": kind, **{name: getattr(info, name, None) for name in names}, "KV cap": cap}


def _check_same(folder: Path, was: msgspec.Struct, now: msgspec.Struct) -> None:
    before, after = msgspec.to_builtins(was), msgspec.to_builtins(now)
    for key in before:
        if key not in _MAY_CHANGE and before[key] != after[key]:
            change = f"{flag_of(key)} {before[key]}, not {after[key]}"
            raise InputError(f"{folder} was run with {change}. Leave that out, or give a new --out.")


def _check_levels(run: RunFolder, was: LoadSettings, load: LoadSettings) -> None:
    """The levels that are still to come may change."""
    done = [load_of(level).amount for level in run.read_levels()]
    kind = next((key for key in LEVEL_KEYS if getattr(was, key)), "concurrency")
    stated = list(getattr(load, kind) or ())
    if done and not (stated and (load.search or stated[: len(done)] == done)):
        listed = ",".join(f"{amount:g}" for amount in done)
        raise InputError(f"{run.path} has finished {flag_of(kind)} {listed}, so the levels must begin so.")
