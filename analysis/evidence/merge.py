"""Join what several files say of one server: settings go to the logs that they describe."""

from collections import defaultdict

from msgspec import structs

from batchscope.analysis.evidence.defaults import apply_defaults
from batchscope.analysis.evidence.names import name_replicas, share_out_gpus
from batchscope.analysis.evidence.replica import were_up_together
from batchscope.analysis.evidence.window import largest
from batchscope.analysis.servers import SERVERS
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.server_settings import Precedence, ServerSettings

_BOOKKEEPING = ("launched", "engine_built", "version", "command", "port", "model_digest")
_TRITON_ONLY = ("frontend_limit", "frontend_optional", "launched", "streaming")


def merge(
    logs: list[ServerLog], server: ServerKind | None = None, *, is_loaded: bool = False
) -> list[ServerLog]:
    """A log for each engine that was observed or, if none of its kind was, for each launch.

    With neither, a load or a GPU still shows that there was some server.
    """
    logs = [structs.replace(log, settings=log.settings.copy(), notes=list(log.notes)) for log in logs]
    _reassign_shared_runtime(logs)
    logs = _without_runners(logs)
    by_server: dict[ServerKind, list[ServerLog]] = defaultdict(list)
    beside = [log for log in logs if log.router or (log.server is ServerKind.ANY and not log.samples)]
    kinds = {log.server for log in logs if not log.router} - {ServerKind.ANY}
    for log in logs:
        if not any(log is other for other in beside):
            if log.server is ServerKind.ANY and len(kinds) == 1:  # a dashboard's legends name no server
                (log.server,) = kinds
            by_server[log.server].append(log)
    name_replicas([log for same in by_server.values() for log in _engines(same)])
    merged = [log for same in by_server.values() for log in _merge_one_kind(same)]
    gpus = [sample for log in beside for sample in log.gpus]
    routers = [log.router for log in beside if log.router and log.router.workers]
    if not merged and (is_loaded or gpus or routers):
        merged = [ServerLog(source="", server=server or ServerKind.ANY)]
    share_out_gpus(merged, gpus)
    for log in merged:
        log.router = routers[-1] if routers else None
        for asked in beside:
            _copy_into(log.settings, asked.settings)
        _drop_contradicted(log)
    return merged


def _reassign_shared_runtime(logs: list[ServerLog]) -> None:
    """TensorRT-LLM's start-up lines and builds are Triton's, unless only trtllm-serve is in sight."""
    triton = [log for log in logs if log.server is ServerKind.TRITON]
    is_triton = any(log.is_observed or log.settings.origins.keys() & _TRITON_ONLY for log in triton)
    if not is_triton and any(log.server is ServerKind.TRTLLM for log in logs):
        for log in triton:
            log.server = ServerKind.TRTLLM


def _without_runners(logs: list[ServerLog]) -> list[ServerLog]:
    """Ollama's log holds llama.cpp's lines. They never show the queue, but their warnings count."""
    sources = {log.source for log in logs if log.server is ServerKind.OLLAMA}
    for outer in (log for log in logs if log.server is ServerKind.OLLAMA):
        for inner in (
            log for log in logs if log.server is ServerKind.LLAMACPP and log.source == outer.source
        ):
            for name in inner.settings.origins.keys() & {"gpu_layers", "layers"}:
                outer.settings.state(name, getattr(inner.settings, name), inner.settings.origins[name])
    return [
        log
        for log in logs
        if log.server is not ServerKind.LLAMACPP or log.source not in sources or log.events
    ]


def _engines(logs: list[ServerLog]) -> list[ServerLog]:
    """Those that were observed, and those that served nothing but were up beside one that did."""
    serving = [log for log in logs if log.samples]
    return [
        log
        for log in logs
        if log.is_observed
        or (
            log.settings.launched
            and (log.settings.nodes or 1) == 1
            and any(were_up_together(log, x) for x in serving)
        )
    ]


def _merge_one_kind(logs: list[ServerLog]) -> list[ServerLog]:
    server = logs[0].server
    observed = _engines(logs)
    key = "engine_built" if server is ServerKind.TRITON else "launched"
    bare = [log for log in logs if not any(log is other for other in observed)]
    # Two launches are alternatives, as before and after a change. Anything else adds to each.
    launches = [log for log in bare if getattr(log.settings, key)]
    launches = launches if len(launches) > 1 else []
    additions = [log for log in bare if not any(log is launch for launch in launches)]
    if not observed:
        targets = launches or [ServerLog(source=logs[0].source, server=server)]
        for log in targets:
            _add(log, additions)
        return targets
    latest = {(log.source, log.engine): log for log in observed if log.samples}
    for log in observed:
        last = latest.get((log.source, log.engine), log)
        if log.samples and last.samples and log.samples[-1].line < last.samples[0].line:
            log.notes.append(
                f"this is an earlier start: the latest runs from {last.place(last.samples[0].line)}"
            )
        # One that has its own start-up lines is not described by those of another start.
        has_start = _has_start_up(log)
        _add(
            log,
            [other for other in additions if not (has_start and _has_start_up(other))],
            _last_start(log, observed),
        )
        if launches:
            _add_agreed(log, launches)
    return observed


def _add(log: ServerLog, additions: list[ServerLog], peer: ServerLog | None = None) -> None:
    own, log.settings = log.settings, ServerSettings()
    for other in [*additions, *filter(None, [peer])]:
        _copy_into(log.settings, other.settings)
        log.notes += [note for note in other.notes if note not in log.notes and other is not peer]
    for name in own.origins.keys() & log.settings.origins.keys():
        _note_override(log, name, own)
    _copy_into(log.settings, own)
    apply_defaults(log.server, log.settings)


def _add_agreed(log: ServerLog, launches: list[ServerLog]) -> None:
    versions = [launch.settings.copy() for launch in launches]
    for settings in versions:
        apply_defaults(log.server, settings)
    differing = []
    for name, origin in {n: o for settings in versions for n, o in settings.origins.items()}.items():
        if len({getattr(settings, name) for settings in versions}) == 1:
            log.settings.state(name, getattr(versions[0], name), origin)
        elif name not in _BOOKKEEPING and log.settings.precedence(name) is not Precedence.LOGGED:
            differing.append(name)
    if differing:
        places = " and ".join(min(s.origins.values(), key=lambda o: o.place).place for s in versions[:3])
        log.notes.append(
            f"the launches at {places} differ, so only what they share is used; give one at a time"
        )


def _has_start_up(log: ServerLog) -> bool:
    names = ("kv_tokens", "max_seq_len", "max_num_tokens")
    return any(log.settings.precedence(name) is Precedence.LOGGED for name in names)


def _last_start(log: ServerLog, observed: list[ServerLog]) -> ServerLog | None:
    """Metrics have no start-up lines, and borrow those of their replica's log."""
    if _has_start_up(log) or not log.is_scraped:
        return None
    return next((x for x in reversed(observed) if not x.is_scraped and x.replica == log.replica), None)


def _copy_into(settings: ServerSettings, other: ServerSettings) -> None:
    for name, origin in other.origins.items():
        if (value := getattr(other, name)) is None:
            settings.state_unknown(name, origin)
        settings.state(name, value, origin)


def _note_override(log: ServerLog, name: str, own: ServerSettings) -> None:
    asked, logged = getattr(log.settings, name), getattr(own, name)
    overridden = (log.settings.precedence(name), own.precedence(name)) == (
        Precedence.ASKED,
        Precedence.LOGGED,
    )
    if overridden and asked not in (None, logged) and name in ("max_batch_size", "max_num_tokens", "policy"):
        log.notes.append(
            f"{_spelled(log, name)} is {logged}{own.source_of(name)}, "
            f"not {asked}{log.settings.source_of(name)}"
        )


def _spelled(log: ServerLog, name: str) -> str:
    knob = getattr(SERVERS[log.server], name, None)
    return (knob and knob.name) or name


def _drop_contradicted(log: ServerLog) -> None:
    """What the server was seen to do outweighs what it was asked, and what its default is thought to be."""
    settings = log.settings
    for name, most in (
        ("max_batch_size", largest([sample.scheduled for sample in log.samples])),
        ("max_num_tokens", largest([sample.context_tokens or 0 for sample in log.samples])),
    ):
        value, precedence = getattr(settings, name), settings.precedence(name)
        # Some servers count a request that is ending beside the one that takes its place.
        if value and precedence is not Precedence.LOGGED and most > value + (value > 8) * value // 8:
            if precedence is Precedence.ASKED:
                asked = f"{value:,}{settings.source_of(name)}"
                log.notes.append(f"{_spelled(log, name)} cannot be {asked}: the log shows {most:,}")
            settings.forget(name)
    log.notes += [
        origin.describe() for name, origin in settings.origins.items() if getattr(settings, name) is None
    ]
