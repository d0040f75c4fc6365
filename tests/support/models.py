"""Small random checkpoints, and transformers as the reference for them."""

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

from batchscope.engine.models.checkpoint import find_source, with_files
from batchscope.engine.models.config_json import parse_config
from batchscope.engine.scheduling.request import Request
from batchscope.records.settings import EngineSettings
from tests.support.scheduling import make_scheduler

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
VOCAB_SIZE = 512


def save_random_llama(folder, **shape):
    """Gives the checkpoint and its float32 reference."""
    model = save_random_model(folder, "llama", **shape)
    return find_checkpoint(str(folder)), model


def save_random_experts(folder, kind, **shape):
    own = {"num_local_experts": 6} if kind == "mixtral" else {"num_experts": 12, "moe_intermediate_size": 96}
    model = save_random_model(folder, kind, **own | {"num_experts_per_tok": 3} | shape)
    return find_checkpoint(str(folder)), model


def save_random_model(folder, kind, **shape):
    """Gives its float32 reference. The weights are exact in bfloat16."""
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **defaults | shape), attn_implementation="eager"
    ).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Large enough for attention to be uneven, so that a wrong key or position changes the logits.
            if "norm" in name or "ln_" in name:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(std=1.2 * weight.shape[-1] ** -0.5)
            weight.copy_(weight.bfloat16())
    model.save_pretrained(folder, max_shard_size="2MB")
    Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB_SIZE)}, "w0")).save(
        str(folder / "tokenizer.json")
    )
    return model


def random_prompts(lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCAB_SIZE, (length,), generator=generator).tolist() for length in lengths]


def scheduler_for(executor, settings: EngineSettings, window_tokens=None):
    return make_scheduler(
        window_tokens=window_tokens,
        kv_blocks=executor.memory.kv_blocks,
        tokens_per_block=settings.tokens_per_block,
        max_batch_size=settings.max_batch_size,
        max_num_tokens=settings.max_num_tokens,
        policy=settings.policy,
        chunked_prefill=settings.chunked_prefill,
        prefix_cache=settings.prefix_cache,
    )


def decode_greedily(executor, settings, prompts, max_tokens, window_tokens=None):
    """Gives each request's tokens, the logits that chose them, and every step's plan."""
    scheduler = scheduler_for(executor, settings, window_tokens)
    sequences = [
        scheduler.add(Request(i, *request)) for i, request in enumerate(zip(prompts, max_tokens, strict=True))
    ]
    rows, plans = [[] for _ in prompts], []
    while scheduler.num_requests:
        plans.append(plan := scheduler.schedule())
        logits = executor.logits(plan).float().cpu()
        for sequence, row in zip(plan.yielding, logits, strict=True):
            rows[sequence.request.id].append(row)
        scheduler.complete(plan, logits.argmax(dim=-1).tolist())
    return [sequence.tokens for sequence in sequences], [torch.stack(row) for row in rows], plans


@torch.no_grad()
def worst_error(reference, tokens, logits):
    """The largest relative error of any generated position, with the reference fed the same tokens."""
    worst = 0.0
    for sequence, rows in zip(tokens, logits, strict=True):
        expected = last_logits(reference, sequence, len(rows))
        errors = (rows - expected).norm(dim=-1) / expected.norm(dim=-1)
        worst = max(worst, errors.nan_to_num(torch.inf).max().item())
    return worst


def assert_greedy(reference, prompts, tokens, count):
    """Each prompt is followed by `count` tokens, and each is the reference's choice after those before it.

    So they are what `generate` gives, at the cost of one pass over the weights and not of one a token.
    """
    for prompt, sequence in zip(prompts, tokens, strict=True):
        assert sequence == prompt + last_logits(reference, sequence, count).argmax(dim=-1).tolist()
        assert len(sequence) == len(prompt) + count


@torch.no_grad()
def last_logits(model, sequence, count):
    return model(torch.tensor([sequence[:-1]], device=model.device)).logits[0, -count:].float().cpu()


def find_checkpoint(name):
    source = find_source(name)
    return with_files(source).checkpoint(parse_config(source.data, name))
