"""diagnose generate"""

import json
import math
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, MODEL_KEYS, Json, takes_flags
from batchscope.errors import InputError
from batchscope.terminal import printable


@takes_flags("engine_flags", {key: ENGINE_FLAGS[key] for key in (*MODEL_KEYS, "cuda_graphs")})
def generate(
    *,
    prompt: Annotated[str, typer.Argument(help="The text to go on from.")],
    max_tokens: Annotated[
        int | None, typer.Option(min=1, max=10**7, show_default=False, help="[default: 64]")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send it as a user's turn, through the chat template.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="For sampling.")] = None,
    as_json: Json = False,
    engine_flags: dict[str, Any],
) -> None:
    """Print one completion, to see that a model and a backend give legible text.

    Example: diagnose generate --model openai-community/gpt2 "The capital of France is"
    """
    import msgspec

    from batchscope.engine.scheduling.request import Sampling
    from batchscope.records.settings import EngineSettings
    from batchscope.workflows.generate import Generation
    from batchscope.workflows.scenario import with_flags

    if not 0 <= temperature < math.inf:
        raise InputError("--temperature must be 0 or more.")
    if not prompt:
        raise InputError("The prompt is empty.")
    settings, sampling = with_flags(EngineSettings(), engine_flags), Sampling(temperature, seed=seed)
    generation = Generation(
        settings, prompt.encode(errors="replace").decode(), max_tokens, sampling, is_chat=chat
    )
    if as_json:
        result = {
            "text": "".join(generation.pieces()),
            "token_ids": generation.token_ids,
            "prompt_tokens": generation.prompt_tokens,
            "settings": generation.info,
            "simulated": generation.info.simulated,
        }
        print(json.dumps(msgspec.to_builtins(result), indent=2))
        return
    for piece in generation.pieces():
        print(printable(piece), end="", flush=True)
    print()
