"""From a transformers model to one that the executors can run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from batchscope.engine.autodeploy.check import Check
from batchscope.engine.autodeploy.export import export, rehearse
from batchscope.engine.autodeploy.graph import Rewrite, arg, aten, shape
from batchscope.engine.autodeploy.graph_kernels import GraphKernels
from batchscope.engine.autodeploy.model import GraphModel
from batchscope.engine.autodeploy.passes.last_tokens import split_head
from batchscope.engine.autodeploy.pipeline import run_passes
from batchscope.engine.autodeploy.refusal import Unserved
from batchscope.engine.autodeploy.source_model import first_line, load_source_model
from batchscope.engine.models.checkpoint import Source
from batchscope.engine.models.config import ModelConfig, widest_window
from batchscope.engine.scheduling.memory import check_weights_fit
from batchscope.errors import InputError
from batchscope.records.choices import RmsNorm
from batchscope.records.settings import EngineSettings

_MOST_COMPILED_VARIANTS = 32  # one row, several rows and no choice of rows are each compiled apart


def check_without_weights(
    source: Source, settings: EngineSettings, dtype: torch.dtype, device: torch.device, free_bytes: int
) -> None:
    """Give it a source whose weights are not fetched yet."""
    model = load_source_model(source, dtype, torch.device("meta"), trusts_code=settings.trust_remote_code)
    size_bytes = model.num_parameters() * dtype.itemsize
    check_weights_fit(source.name, size_bytes, free_bytes, f"{device.type} device", "--device sim")
    try:
        rehearse(model, _max_seq_len(model))
    except Unserved as error:
        raise error.of(source.name) from error


@torch.no_grad()
def deploy(
    source: Source,
    settings: EngineSettings,
    dtype: torch.dtype,
    device: torch.device,
    notify: Callable[[str], None],
) -> GraphModel:
    try:
        original = load_source_model(source, dtype, device, trusts_code=settings.trust_remote_code)
        model = _rewrite(original, settings)
    except Unserved as error:
        raise error.of(source.name) from error
    notify(f"Sites that each pass matched: {', '.join(f'{name} {n}' for name, n in model.sites.items())}.")
    if device.type == "cuda" and settings.fusion:
        from batchscope.engine.autodeploy.cuda_graph_kernels import BY_NORM

        model.kernels = BY_NORM[settings.rmsnorm or RmsNorm.TRITON](model.config, dtype, device)
    if settings.compile:
        notify("torch.compile runs in the first steps, which may take minutes.")
        model.body, model.is_compiled = _compiled(model.body), True
    return model


def _max_seq_len(original: Any) -> int:
    length = getattr(original.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(length, int) or length < 2:
        raise Unserved("no max_position_embeddings, as with state-space layers or ALiBi")
    return length


def _rewrite(original: Any, settings: EngineSettings) -> GraphModel:
    max_seq_len = _max_seq_len(original)
    check, parameters = Check(original, max_seq_len), original.num_parameters()
    embedding, head = original.get_input_embeddings().weight, original.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding
    rewrite = Rewrite(export(original, max_seq_len), max_seq_len, original.dtype)
    num_tokens = len(embedding)
    # Export's caches keep the model alive. Fusing frees weights only if the graph alone has them.
    for parameter in original.parameters():
        parameter.data = parameter.new_empty(0)

    dump = Path(settings.dump_graph) if settings.dump_graph else None
    sites = run_passes(rewrite, fuses=settings.fusion, dump=dump)
    if rewrite.calls(aten.arange):  # those of a fixed length are constants by now
        raise Unserved("positions that it counts itself, and not from position_ids")
    vocab_size = shape(arg(rewrite.output, 0))[-1]
    if vocab_size > num_tokens:
        raise Unserved("more logits than tokens")
    logits = split_head(rewrite)
    hidden = arg(rewrite.output, 0)
    rewrite.module.recompile()
    config = _shape(rewrite, parameters, shape(hidden)[-1], vocab_size, is_tied=is_tied)
    model = GraphModel(
        config=config,
        kernels=GraphKernels(config),
        body=rewrite.module,
        head=logits,
        hidden_row=embedding.new_empty(config.hidden_size, dtype=hidden.meta["val"].dtype),
        reaches=rewrite.reaches,
        sites=sites,
    )
    check.require(model)
    return model


def _shape(
    rewrite: Rewrite, parameters: int, hidden_size: int, vocab_size: int, *, is_tied: bool
) -> ModelConfig:
    """Its attention, with the MLP that gives a Llama as many weights: memory and the simulator go by that."""
    heads, layers = rewrite.heads, len(rewrite.reaches)
    assert heads
    per_layer = (parameters - (2 - is_tied) * vocab_size * hidden_size) / layers / hidden_size
    return ModelConfig(
        num_layers=layers,
        hidden_size=hidden_size,
        mlp_size=max(1, int((per_layer - 2 * (heads.query + heads.kv) * heads.size - 2) / 3)),
        num_heads=heads.query,
        num_kv_heads=heads.kv,
        head_size=heads.size,
        vocab_size=vocab_size,
        max_seq_len=rewrite.max_seq_len,
        rms_norm_eps=0.0,  # each norm has its own in the graph
        tied_embeddings=is_tied,
        window_tokens=widest_window(reach.window for reach in rewrite.reaches),
    )


def _compiled(body: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config, exc, maybe_mark_dynamic

    compiled = torch.compile(body, fullgraph=True, dynamic=False)

    def run(token_ids: torch.Tensor, positions: torch.Tensor, wanted: torch.Tensor | None) -> Any:
        inputs = [None if each is None else each.clone() for each in (token_ids, positions, wanted)]
        for each in inputs:
            if each is not None:
                maybe_mark_dynamic(each, each.dim() - 1)
        try:
            with config.patch(recompile_limit=_MOST_COMPILED_VARIANTS):
                return compiled(*inputs)
        except exc.TorchDynamoException as error:
            raise InputError(f"--compile failed, so leave it out: {first_line(error)}") from error

    return run
