"""What each version of a server does when an option is left out, and what it derives from the others."""

from collections.abc import Iterator

from batchscope.records.choices import Policy
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import Authority, Origin, ServerSettings

# A setting, its value, and what to say of it if the default depends on something that is not known.
Default = tuple[str, object, str | None]
_LLAMACPP_AUTO_SLOTS_BUILD = 7000  # about then, in late 2025, the default went from 1 slot to 4


def apply_defaults(server: ServerKind, settings: ServerSettings) -> None:
    for seen, defaults in _DEFAULTS.get(server, {}).items():
        if (origin := settings.origins.get(seen)) is None:
            continue
        version = ".".join(map(str, settings.version or ()))
        for name, value, doubt in list(defaults(settings)):
            remark = "the default" + (f" of {version}" if version else "") + (f" {doubt}" if doubt else "")
            if name not in settings.origins:
                settings.state(
                    name, value, Origin(origin.place, Authority.DEFAULT, f"{remark}, for want of a value at")
                )
    if server is ServerKind.TRITON:
        _override_triton_policy(settings)
    if settings.graphs_off_by:
        settings.cuda_graphs, settings.origins["cuda_graphs"] = False, settings.origins["graphs_off_by"]
    _share_among_ranks(settings)
    _cap_batch(settings)
    _size_pool(settings)


def _share_among_ranks(settings: ServerSettings) -> None:
    """A rank logs its share of a limit, where the command gives the whole."""
    if settings.dp_attention and settings.replicas and (settings.attention_ranks or 1) == 1:
        settings.attention_ranks = settings.replicas
    if (ranks := settings.attention_ranks or 1) == 1:
        return
    for name in ("max_batch_size", "running_cap"):
        if (whole := getattr(settings, name)) and settings.authority(name) is Authority.ASKED:
            remark = f"each of {ranks} ranks' share of {whole:,}, set at"
            settings.state(
                name, max(1, whole // ranks), Origin(settings.origins[name].place, Authority.LOGGED, remark)
            )


def _cap_batch(settings: ServerSettings) -> None:
    if (cap := settings.running_cap) and cap <= (settings.max_batch_size or cap):
        if settings.max_batch_size and not settings.uncapped_batch_size:
            settings.state("uncapped_batch_size", settings.max_batch_size, settings.origins["max_batch_size"])
        settings.max_batch_size, settings.origins["max_batch_size"] = cap, settings.origins["running_cap"]


def _size_pool(settings: ServerSettings) -> None:
    """Servers give the pool in blocks or in tokens; one with no blocks has them a token long."""
    block = settings.tokens_per_block
    if settings.kv_block_cap and block and not settings.kv_token_cap:
        settings.state("kv_token_cap", settings.kv_block_cap * block, settings.origins["kv_block_cap"])
    if settings.kv_blocks and block:
        settings.state("kv_tokens", settings.kv_blocks * block, settings.origins["kv_blocks"])


def _override_triton_policy(settings: ServerSettings) -> None:
    asked = settings.policy is Policy.MAX_UTILIZATION and settings.authority("policy") is Authority.ASKED
    if asked and settings.streaming and not settings.chunked_prefill:
        remark = "forced, as the model is decoupled and not chunked; max_utilization is set at"
        origin = Origin(settings.origins["policy"].place, Authority.ASKED, remark)
        settings.state("policy", Policy.GUARANTEED_NO_EVICT, origin)


def _before(settings: ServerSettings, *version: int) -> bool:
    """An unknown version is taken to be a recent one."""
    return settings.version is not None and settings.version < version


def _vllm(settings: ServerSettings) -> Iterator[Default]:
    longest = settings.max_seq_len
    yield "tokens_per_block", 16 if _before(settings, 0, 30) else None, None
    if not _before(settings, 0, 8):
        yield "max_batch_size", 256, "(1,024 on a GPU with 70 GiB or more, except the A100)"
        yield "chunked_prefill", True, None
        if not _before(settings, 0, 36):
            yield "kv_fraction", 1.0, "on CUDA and ROCm" + " from 0.36" * (not settings.version)
        return
    yield "max_batch_size", 256, None
    chunked = settings.chunked_prefill
    if chunked is None and (longest or _before(settings, 0, 5, 4)):
        chunked = not _before(settings, 0, 5, 4) and (longest or 0) > 32_768
    yield "chunked_prefill", chunked, None
    if chunked:
        yield "max_num_tokens", 512 if _before(settings, 0, 6, 5) else 2048, None
    elif longest:
        yield "max_num_tokens", max(longest, 2048), None


def _sglang(settings: ServerSettings) -> Iterator[Default]:
    if settings.speculative:
        yield "max_batch_size", 32 if _before(settings, 0, 4, 5) else 48, "with speculative decoding"
    if settings.chunked_prefill is False:
        yield "max_num_tokens", 16_384, None


def _tgi(settings: ServerSettings) -> Iterator[Default]:
    yield "frontend_limit", 128, None
    if _before(settings, 3):
        yield "chunked_prefill", False, None


def _llamacpp(settings: ServerSettings) -> Iterator[Default]:
    if settings.version is None:
        yield "max_batch_size", 1, "until late 2025 (4 since)"
    else:
        yield "max_batch_size", 1 if _before(settings, _LLAMACPP_AUTO_SLOTS_BUILD) else 4, None
        is_auto = settings.max_batch_size is None and not _before(settings, _LLAMACPP_AUTO_SLOTS_BUILD)
        yield "kv_shared_by_slots", is_auto or None, None
    yield "max_num_tokens", 2048, None


def _ollama(settings: ServerSettings) -> Iterator[Default]:
    yield "max_batch_size", 1, None


def _trtllm(settings: ServerSettings) -> Iterator[Default]:
    yield "max_batch_size", 2048, None
    yield "max_num_tokens", 8192, None
    yield "tokens_per_block", 32, None
    yield "policy", Policy.GUARANTEED_NO_EVICT, None


def _engine_build(settings: ServerSettings) -> Iterator[Default]:
    if _before(settings, 0, 8):
        return  # each model had a build script, with defaults of its own
    if _before(settings, 0, 11):
        yield "max_batch_size", 1, None
        return
    doubt = None if settings.version else "from 0.14 (256 from 0.11, and 1 before)"
    yield "max_batch_size", 256 if _before(settings, 0, 14) else 2048, doubt
    yield "max_num_tokens", 8192, None


def _triton(settings: ServerSettings) -> Iterator[Default]:
    yield "policy", Policy.GUARANTEED_NO_EVICT, None
    yield "chunked_prefill", False, None


_DEFAULTS = {
    ServerKind.VLLM: {"launched": _vllm},
    ServerKind.SGLANG: {"launched": _sglang},
    ServerKind.TGI: {"launched": _tgi},
    ServerKind.LLAMACPP: {"launched": _llamacpp},
    ServerKind.OLLAMA: {"launched": _ollama},
    ServerKind.TRTLLM: {"launched": _trtllm},
    ServerKind.TRITON: {"engine_built": _engine_build, "launched": _triton},
}
