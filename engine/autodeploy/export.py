"""Export a model to a graph of token ids and positions, in which each attention is one node."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, fx
from torch.export import Dim

from batchscope.engine.autodeploy.refusal import Unserved
from batchscope.engine.autodeploy.source_model import first_line

T = TypeVar("T")
_INTERFACE = "batchscope"
_OWN_ATTENTION = "no attention that goes through transformers' attention interface"
_SEEN_ROWS = 8
# What models pass on to attention and our kernels may ignore. The window is read from the mask.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "output_attentions"}
_VARIANTS = {
    "softcap": "soft-capped attention scores",
    "s_aux": "attention sinks",
    "position_bias": "a bias on its attention scores",
    "head_mask": "masked attention heads",
}


@torch.library.custom_op("batchscope::dense_attention", mutates_args=())
def dense_attention(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scale: float) -> Tensor:
    """From [batch, heads, tokens, head size] to [batch, tokens, heads, head size].

    `seen` has a row of the mask for each of `probed_positions`, since the whole mask would be too large.
    """
    raise RuntimeError("This only marks a place in the graph.")


@dense_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scale: float) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


def probed_positions(max_seq_len: int, device: torch.device) -> Tensor:
    """The last, and others at growing gaps, so that a chunked mask cannot pass for a window."""
    n = torch.arange(_SEEN_ROWS, device=device)
    return (max_seq_len - 1 - n - n * (n - 1) * max_seq_len // 47).clamp(min=0)


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token_ids: Tensor, positions: Tensor) -> Any:
        # Without a mask, transformers would search the positions for packed sequences.
        mask = torch.ones_like(token_ids)
        return self.model(
            input_ids=token_ids, position_ids=positions, attention_mask=mask, use_cache=False
        ).logits


def export(model: Any, max_seq_len: int) -> fx.GraphModule:
    """The graph shares the model's weights."""
    return _with_attention_marked(model, max_seq_len, lambda module: trace(module, model.device))


def rehearse(model: Any, max_seq_len: int) -> None:
    """Refuses the attention that `export` would, for a model on the meta device, which has no weights."""
    try:
        _with_attention_marked(model, max_seq_len, lambda module: module(*_example_inputs(model.device)))
    except Unserved as error:
        if "meta" not in str(error.__cause__).lower():  # code that needs values may yet be served
            raise


@torch.no_grad()
def _with_attention_marked(model: Any, max_seq_len: int, run: Callable[[torch.nn.Module], T]) -> T:
    def mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
        rows, first = (
            probed_positions(max_seq_len, model.device),
            torch.zeros((), dtype=torch.long, device=model.device),
        )
        return mask_function(
            first, first, rows[:, None], torch.arange(max_seq_len, device=model.device)[None]
        )

    def attention(*arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
        marked.append(True)
        return _mark_attention(*arguments, **keywords)

    marked: list[bool] = []
    transformers.AttentionInterface.register(_INTERFACE, attention)
    transformers.AttentionMaskInterface.register(_INTERFACE, mask)
    model.config._attn_implementation = _INTERFACE
    try:
        result = run(_Logits(model))
    except Unserved:
        raise
    except Exception as error:  # a model's own code may raise anything
        what = (
            "code that torch.export cannot follow"
            if marked
            else f"{_OWN_ATTENTION}, or other code that fails before it"
        )
        raise Unserved(f"{what} ({first_line(error)})") from error
    if not marked:
        raise Unserved(_OWN_ATTENTION)
    return result


def _example_inputs(device: torch.device) -> tuple[Tensor, ...]:
    # Sizes of 0 and 1, and equal ones, would be taken as fixed.
    return tuple(torch.zeros(2, 3, dtype=torch.long, device=device) for _ in range(2))


def trace(module: torch.nn.Module, device: torch.device) -> fx.GraphModule:
    """It takes token ids and positions, whose batch and tokens are dynamic."""
    inputs, sizes = _example_inputs(device), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = torch.export.export(module, inputs, dynamic_shapes=(sizes, sizes), strict=False)
    schemas = (getattr(node.target, "_schema", None) for node in program.graph.nodes)
    if any(schema and schema.is_mutable for schema in schemas):
        program = program.run_decompositions({})  # the passes rely on no value changing
    return _with_weights(program)


def _mark_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    if more.pop("is_causal", getattr(module, "is_causal", True)) is False:
        raise Unserved("attention that is not causal")
    for name, value in more.items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise Unserved(_VARIANTS.get(name, f"attention that takes {name!r}"))
    return dense_attention(q, k, v, attention_mask, q.shape[-1] ** -0.5 if scaling is None else scaling), None


def _with_weights(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """An exported program takes its weights as inputs, and checks sizes that we will not keep to."""
    # A copy, since export's caches would keep the weights of its own module alive.
    module = fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    stored = {**program.state_dict, **program.constants}
    graph = module.graph
    nodes = {node.name: node for node in graph.find_nodes(op="placeholder")}
    for spec in program.graph_signature.input_specs:
        if spec.target is not None:
            old, value = nodes[spec.arg.name], stored[spec.target]
            if not isinstance(value, Tensor):
                raise Unserved(f"a constant that is not a tensor, {spec.target}")
            module.register_buffer(old.name, value.detach())
            with graph.inserting_after(list(nodes.values())[-1]):
                new = graph.get_attr(old.name)
            new.meta = old.meta
            old.replace_all_uses_with(new)
            graph.erase_node(old)
    (output,) = graph.find_nodes(op="output")
    results: Any = output.args[0]
    if len(results) != 1:
        raise Unserved("state that changes from one step to the next")
    output.args = (results[0],)
    return module
