"""Measure the plateau, the advice that did not help, and the fix. The figures are in docs/performance.md.

Arguments are passed on to each sweep, as in: python -m benchmarks.founding_incident --device sim
"""

import sys
from pathlib import Path

from benchmarks.commands import print_table, sweep

SCENARIO = Path(__file__).parents[1] / "scenarios" / "kv-cap.yaml"
VARIANTS = [[], ["--max-num-tokens", "409600"], ["--max-kv-tokens", "0"]]


def main(extra: list[str]) -> None:
    rows = []
    for flags in VARIANTS:
        result = sweep("--scenario", str(SCENARIO), *flags, *extra)
        levels = result["levels"]
        rates = [f"{level['output_tokens_per_s']:,.0f}" for level in levels]
        name = (f"`{' '.join(flags)}`" if flags else "none") + (" (simulated)" if result["simulated"] else "")
        rows.append(
            [name, *rates, f"{levels[-1]['effective_batch']:.1f}", f"`{result['findings'][0]['cause']}`"]
        )
    header = ["Added flags", *(f"Tokens/s at {level['concurrency']}" for level in levels)]
    header += ["Effective batch", "Top finding"]
    print_table(header, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
