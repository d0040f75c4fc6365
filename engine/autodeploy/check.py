"""Hold the rewritten graph against the model as its authors wrote it, before it serves anyone."""

from typing import Any

import torch
from torch import Tensor

from batchscope.engine.autodeploy.model import GraphModel
from batchscope.engine.autodeploy.refusal import Unserved
from batchscope.engine.autodeploy.source_model import first_line
from batchscope.engine.executors.cpu_attention import attend

_TOKENS = 24
# Relative errors. The preset's 32 random layers differ by 0.06 in bfloat16; a wrong graph, by about 1.
_ROUNDING_32, _ROUNDING_16 = 0.002, 0.3


class Check:
    def __init__(self, model: Any, max_seq_len: int) -> None:
        count, generator = min(_TOKENS, max_seq_len), torch.Generator().manual_seed(0)
        vocab_size = model.get_input_embeddings().num_embeddings
        self._tokens = torch.randint(vocab_size, (count,), generator=generator).to(model.device)
        order = torch.randperm(count - 1, generator=generator).tolist()
        order.insert(count // 2, count - 1)  # so that the last token has a neighbour on each side
        self._positions, self._vocab_size = torch.tensor(order, device=model.device), vocab_size
        self._allowed = _ROUNDING_32 if model.dtype == torch.float32 else _ROUNDING_16
        try:
            self._expected = model(input_ids=self._tokens[None], use_cache=False).logits[0]
        except Exception as error:  # a model's own code may raise anything
            raise Unserved(f"a forward pass that fails in transformers ({first_line(error)})") from error

    def require(self, model: GraphModel) -> None:
        """The tokens go in shuffled, which shows any layer but attention that reads a token's neighbours."""
        positions = self._positions

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            reach = model.reaches[layer]
            seen = reach.sees(positions[:, None], positions)[None, None]
            return attend(q[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None], seen, reach.scale)[0]

        tokens, is_last = self._tokens[positions], positions == len(positions) - 1
        try:
            logits, again = (
                model.logits(model.forward(each, positions, attention, None))
                for each in (tokens, (tokens + is_last) % self._vocab_size)
            )
        except (RuntimeError, IndexError) as error:
            raise Unserved(f"a graph that does not run on a flat batch ({first_line(error)})") from error
        # This holds to the bit, so rounding hides nothing from it.
        if logits.isfinite().all() and not torch.equal(logits[~is_last], again[~is_last]):
            raise Unserved(
                "layers other than attention that mix tokens, as convolutions and state-space layers do"
            )
        ours, theirs = (
            x.float() - x.float().mean(-1, keepdim=True) for x in (logits, self._expected[positions])
        )
        if not (difference := float((ours - theirs).norm() / theirs.norm())) <= self._allowed:
            raise Unserved(
                "attention or positions unlike ours, or values beyond its --dtype: the rewritten graph's "
                f"logits differ from transformers' by {difference:.1%}"
            )
