"""How long `diagnose plan` takes as a whole command, as the median of three runs. See docs/performance.md."""

import time
from statistics import median

from benchmarks.commands import diagnose, print_table

_RUNS = 3
_MODELS = ("Llama-3.3-70B", "Qwen3-30B-A3B", "gpt-oss-120b")
_QUESTIONS = {
    "A curve of 8 levels, s": "--gpu h100 --tp 4 --concurrency 1,4,16,32,64,128,256,512",
    "A search of all cards, s": "--rate 40 --slo ttft=1s,itl=50ms",
}


def _seconds(model: str, flags: str) -> float:
    start_s = time.perf_counter()
    diagnose("plan", "--model", model, "--isl", "1000", "--osl", "250", *flags.split())
    return time.perf_counter() - start_s


def main() -> None:
    rows = [
        [
            model,
            *(f"{median(_seconds(model, flags) for _ in range(_RUNS)):.1f}" for flags in _QUESTIONS.values()),
        ]
        for model in _MODELS
    ]
    print_table(["Model", *_QUESTIONS], rows)


if __name__ == "__main__":
    main()
