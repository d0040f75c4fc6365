"""Go on with a sweep that ended early, and refuse to mix two different ones in a folder."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from batchscope.analysis.stats.curve import load_of
from batchscope.errors import InputError
from batchscope.loadgen.secrecy import HIDDEN, without_secrets
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads.rows import Dataset
from batchscope.records import stored
from batchscope.records.run_folder import CONTEXT_LENGTH, Manifest, RunFolder
from batchscope.records.server_log import ServerKind
from batchscope.records.settings import LoadSettings, Scenario
from batchscope.workflows.analyze import is_unfinished
from batchscope.workflows.sameness import DATASET, Fingerprints, describe_difference, digest, of_files
from batchscope.workflows.scenario import LEVEL_KEYS, Flags, flag_of, settle

# They say how the server is reached, and do not change what is measured.
_MAY_CHANGE = {
    *("url", "timeout", "stall_timeout", "api_key_env", "header", "ca_file", "metrics_url", "server_log"),
    *("driver", "processes", *LEVEL_KEYS),
}
_ENGINE_IDENTITY = ("model", "device_name", "dtype", "quant", "max_num_tokens", "max_batch_size", "policy")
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
    _check_same(folder, without_secrets(was), without_secrets(load))
    for name, value in was.extra_body.items():  # those that are hidden have fingerprints
        if HIDDEN not in str(value) and value != load.extra_body[name]:
            refuse_if_changed(folder, f"--extra-body's {name} has changed")
    if manifest.engine:
        _check_same(folder, manifest.engine, scenario.engine)
    if was.header and not load.header:
        names = ", ".join(header.partition(":")[0] for header in was.header)
        raise InputError(f"Headers are not stored. Give them again with --header: {names}.")
    if HIDDEN in str(load.extra_body):
        raise InputError("The values of --extra-body are not stored. Give it again.")
    _check_levels(run, was, load)
    return structs.replace(scenario, load=load)


def resumed_manifest(earlier: Manifest, now: Manifest, folder: Path) -> Manifest:
    """What was asked for is the same. This checks what answers."""
    refuse_other_server(folder, earlier, now)
    fingerprints, resumed = earlier.fingerprints | now.fingerprints, (*earlier.resumed, now.created)
    return structs.replace(earlier, load=now.load, fingerprints=fingerprints, resumed=resumed)


def refuse_other_server(folder: Path, earlier: Manifest, now: Manifest) -> None:
    refuse_if_changed(folder, describe_difference(_identity(earlier), _identity(now)))


def refuse_if_changed(folder: Path, change: str | None) -> None:
    if change:
        raise InputError(
            f"{folder} cannot go on, since its results would not be alike: {change}. Give a new --out."
        )


def fingerprints_of(scenario: Scenario, target: Target, dataset: Dataset) -> Fingerprints:
    """Of what the settings name, and do not hold."""
    load, listing = scenario.load, target.listing
    found = {f"--extra-body's {name}": digest(x, is_secret=True) for name, x in load.extra_body.items()}
    if load.dataset:
        found[DATASET] = digest(dataset.rows)
    for key, name in (("id", "the served model"), ("max_model_len", CONTEXT_LENGTH)):
        found |= {name: str(listing[key])} if key in listing else {}
    if "root" in listing:  # a served name can stay while the weights behind it change
        found["the checkpoint behind the served model"] = digest(listing["root"])
    return found | ({} if load.url else of_files(scenario.engine.files))


def _identity(manifest: Manifest) -> dict[str, Any]:
    info = manifest.engine_info
    found = {
        "the kind of server": ServerKind.BATCHSCOPE if info else manifest.server,
        **manifest.fingerprints,
    }
    if info:
        # Without a cap the pool follows the memory that is free, and so differs a little at each start.
        is_capped = info.memory.kv_blocks < info.memory.kv_blocks_uncapped
        found["the KV cap"] = str(info.memory.kv_blocks * info.tokens_per_block if is_capped else None)
        found |= {f"the engine's {name}": getattr(info, name) for name in _ENGINE_IDENTITY}
    return found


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
