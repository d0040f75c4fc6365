"""Fill in the options that were left out, and the settings that follow from the others."""

from batchscope.analysis.servers import SERVERS
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import Origin, Precedence, ServerSettings


def apply_defaults(server: ServerKind, settings: ServerSettings) -> None:
    for seen, defaults in SERVERS[server].defaults.items():
        if (origin := settings.origins.get(seen)) is None:
            continue
        version = ".".join(map(str, settings.version or ()))
        for name, value, doubt in list(defaults(settings)):
            remark = "the default" + (f" of {version}" if version else "") + (f" {doubt}" if doubt else "")
            if name not in settings.origins:
                settings.state(
                    name, value, Origin(origin.place, Precedence.DEFAULT, f"{remark}, for want of a value at")
                )
    SERVERS[server].derive(settings)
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
        if (whole := getattr(settings, name)) and settings.precedence(name) is Precedence.ASKED:
            remark = f"each of {ranks} ranks' share of {whole:,}, set at"
            settings.state(
                name, max(1, whole // ranks), Origin(settings.origins[name].place, Precedence.LOGGED, remark)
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
