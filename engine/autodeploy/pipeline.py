"""The passes in their order, with a count and an optional dump of each."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from batchscope.engine.autodeploy.graph import Rewrite
from batchscope.engine.autodeploy.passes import attention, last_tokens, matmuls, norm, simplify
from batchscope.errors import InputError


class Pass(NamedTuple):
    name: str
    run: Callable[[Rewrite], int]
    is_fusion: bool = True  # so --no-fusion leaves it out


PASSES = (
    Pass("simplify", simplify.simplify, is_fusion=False),
    Pass("linear", simplify.match_linear, is_fusion=False),
    Pass("paged_attention", attention.page_attention, is_fusion=False),
    Pass("rope", attention.match_rope),
    Pass("rms_norm", norm.match_rms_norm),
    Pass("joined_matmuls", matmuls.fuse_matmuls),
    Pass("gated_activation", matmuls.match_gated_activation),
    Pass("qkv_attention", attention.fuse_projection),
    Pass("last_tokens", last_tokens.keep_last_tokens, is_fusion=False),
    Pass("residual_norm", norm.fuse_residual),
)


def run_passes(rewrite: Rewrite, *, fuses: bool, dump: Path | None) -> dict[str, int]:
    """How many sites each matched."""
    _dump(rewrite, dump, "00-exported")
    sites = {}
    for number, each in enumerate(PASSES, 1):
        if fuses or not each.is_fusion:
            sites[each.name] = each.run(rewrite)
            rewrite.tidy()
            _dump(rewrite, dump, f"{number:02}-{each.name}")
    return sites


def _dump(rewrite: Rewrite, folder: Path | None, name: str) -> None:
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.txt").write_text(rewrite.graph.python_code("self").src.strip() + "\n", "utf-8")
        except OSError as error:
            raise InputError(f"--dump-graph cannot write in {folder}: {error.strerror}.") from error
