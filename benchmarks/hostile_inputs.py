"""What hostile input costs the readers: bombs under a cap on memory, crafted files, and pumped patterns.

It exits 1 if a bomb is not refused, or if anything grows faster than its input.
"""

import argparse
import ast
import contextlib
import gzip
import importlib
import itertools
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from batchscope.errors import InputError
from batchscope.loadgen.protocols.openai import OpenAiProtocol
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.workflows.analyze import analyze
from batchscope.workflows.scenario import settle

_CAP_BYTES = 1 << 30
_CAP_CPU_S = 60
_STEP = 4  # the larger input is this many times the smaller, so quadratic time grows 16 times
_MOST_GROWTH = 9
_NOISE_S = 0.25
_ROOT = Path(__file__).parents[1]
_SIGNS = "a1 \n\"'\\{}[]():,.-_=/#$|"
_COMMANDS = {
    "analyze": ["analyze"],
    "dataset": ["bench", "--device", "sim", "--requests", "1", "--dataset"],
    "scenario": ["sweep", "--device", "sim", "--scenario"],
}
_VLLM = (
    "INFO 09-20 10:00:00 Avg prompt throughput: 9.0 tokens/s, Avg generation throughput: 4.5 tokens/s, "
    "Running: 8 reqs, Waiting: 3 reqs, GPU KV cache usage: 20.0%\n"
)
_RESULT = '{"model_id":"m","num_prompts":1,"completed":1,"duration":1,'


def endless(unit: str, head: str = "", *, packed: bool = False) -> Iterator[bytes]:
    block = unit.encode() * ((1 << 22) // len(unit))
    yield head.encode()
    yield from itertools.repeat(gzip.compress(block) if packed else block)


def numbered(form: str, size: int) -> str:
    """About `size` characters of `form`, with a new number for each @."""
    return "".join(form.replace("@", str(number)) for number in range(1, size // (len(form) + 3)))


def repeated(unit: str, size: int) -> str:
    return unit * (size // len(unit))


def laughs(form: str) -> str:
    levels = (f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 9)) for n in range(12))
    return "\n".join(["args: x", "a0: &a0 {args: x}", *levels, ""])


def bombs() -> Iterator[tuple[str, str, Iterable[bytes]]]:
    for reader in _COMMANDS:
        yield reader, "endless zeros", endless("\0")
        yield reader, "an endless line", endless("a")
        yield reader, "100,000 brackets", [b"[" * 100_000]
        yield reader, "100,000 braces", [b'{"a":' * 40_000 + b"{" * 60_000]
    for reader, line in (("analyze", _VLLM), ("dataset", '{"prompt": "a"}\n')):
        for name, unit in (("zeros", "\0"), ("newlines", "\n"), ("one line", line)):
            yield reader, f"endless gzip of {name}", endless(unit, packed=True)
    for reader in ("analyze", "scenario"):
        yield reader, "billion laughs", [laughs("[{}]").encode()]
        yield reader, "billion merges", [laughs("{{<<: [{}]}}").encode()]
        yield reader, "an alias of itself", [b"args: &a [*a]\n"]
    yield "analyze", "an endless line of records", endless(_VLLM.strip())
    yield "analyze", "an endless result", endless("0,", _RESULT + '"ttfts":[')
    yield "analyze", "a result nested 100,000 deep", [(_RESULT + '"a":' + "[" * 100_000).encode()]
    yield "analyze", "variables that multiply", [b"A=a\n" + b'A="$A $A"\n' * 20 + b"x --y " + b"$A " * 40_000]
    yield (
        "analyze",
        "a million engines",
        [numbered('vllm:num_requests_running{engine="@"} 1\n', 43 << 20).encode()],
    )
    yield "dataset", "an endless array", endless("{},", "[")
    yield "dataset", "100 MB of empty entries", [b"[", b"{}," * (33 << 20), b"{}]"]


# Commands, configs and tables are read in a file's first 128 KiB.
_DOCUMENTS: dict[str, Callable[[int], str]] = {
    "escaped quotes": lambda n: "x --y " + repeated('"\\', n),
    "variables, then commands": lambda n: numbered("export A@=1\n", n // 2) + repeated("x 'a -b'\n", n // 2),
    "nested loops": lambda n: (
        repeated("for i in {1..999999999}\n", n // 2) + repeated("curl -s x &\n", n // 2)
    ),
    "opening words": lambda n: repeated("{ ", n) + "--x",
    "a long list": lambda n: "vllm serve --cuda-graph-sizes " + repeated("1 ", n),
    "launches": lambda n: repeated("trtllm-serve -b 1\n", n),
    "long words": lambda n: "x --y " + repeated("bench/" * 50 + " ", n),
    "YAML values": lambda n: "args: [" + repeated("1,", n) + "]",
    "YAML aliases": lambda n: (
        "a: &a [" + repeated("1,", n // 2) + "]\nb:\n" + repeated("- args: *a\n", n // 2)
    ),
    "pbtxt models": lambda n: "instance_group\n" + repeated('name:"a"\n', n),
    "pbtxt spaces": lambda n: "instance_group" + repeated(" ", n),
    "table headers": lambda n: repeated("users,tps\n", n),
    "table rows": lambda n: "users,tps,latency\n" + numbered("@,1.234,2\n", n),
    "table groups": lambda n: "users,tps,run\n" + numbered("1,1,@\n2,2,@\n", n),
    "table columns": lambda n: "users" + repeated(",tps", n // 33) + "\n" + repeated("1,1\n", n),
    "accents": lambda n: "a" + repeated("\u0301\u0316", n // 2),
}
_REPLY = '{"status":"success","data":{"resultType":"vector","result":['
_LOGS: dict[str, Callable[[int], str]] = {
    "empty lines": lambda n: "a" + repeated("\n", 16 * n),
    "bare markers": partial(repeated, ",state:{"),
    "bare keys": partial(repeated, "waiting_requests:"),
    "hosts": partial(numbered, "h@ | " + _VLLM),
    "restarts": partial(repeated, "KV cache size: 900 tokens\n" + _VLLM),
    "hangs": partial(numbered, f"(Actor pid=@) {_VLLM}Engine iteration timed out\n"),
    "label sets": partial(numbered, 'vllm:num_requests_running{a="@"} 1\n'),
    "cache labels": partial(numbered, 'vllm:cache_config_info{a@="1"} 1\n'),
    "long labels": partial(repeated, "vllm:num_requests_running{" + "a" * 3900 + "} 1\n"),
    "llama.cpp tasks": partial(numbered, "slot release: id 1 | task @ | stop processing: n_past = 1\n"),
    "fields around lines": partial(numbered, '{"k@":"a-@","pod":"b","log":"' + _VLLM[:-1] + '"}\n'),
    "headings of files": partial(numbered, "==> f@ <==\n" + _VLLM),
    "series": lambda n: (
        _REPLY
        + numbered('{"metric":{"__name__":"vllm:num_requests_running","pod":"@"},"value":[1e9,"1"]},', n)
        + "{}]}}"
    ),
    "legends": lambda n: (
        "Time" + repeated(",Running", n // 2) + "\n1790000000" + repeated(",1", n // 8) + "\n"
    ),
    "results": partial(repeated, _RESULT + '"a":1}\n'),
}


def crafted() -> Iterator[tuple[str, Callable[[Path], object], Callable[[int], str], int]]:
    """Each with its reader, and its larger size."""
    for cases, size in ((_DOCUMENTS, 120_000), (_LOGS, 1 << 20)):
        for name, build in cases.items():
            yield name, lambda path: analyze([path]), build, size
    yield "dataset entries", read_dataset, partial(repeated, '{"prompt":"a"}\n'), 1 << 21
    yield "trace rows", read_dataset, lambda n: "inputtokens,outputtokens\n" + repeated("1,1\n", n), 1 << 20
    scenario = partial(settle, load_flags={}, engine_flags={})
    yield "scenario keys", scenario, partial(numbered, "a@: 1\n"), 200_000
    yield "a base-60 number", scenario, lambda n: "description: 1" + repeated(":1", n), 250_000
    yield "SSE, a byte a read", _decode_bytewise, lambda n: "data: " + repeated("a", n), 1 << 20


def _decode_bytewise(path: Path) -> object:
    protocol = OpenAiProtocol("m", chat=True, stream=True, extra_body={})
    return protocol.decode([(0.0, bytes([byte])) for byte in path.read_bytes()])


def _cap() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_CAP_BYTES, _CAP_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (_CAP_CPU_S, _CAP_CPU_S))


def measure_bombs() -> Iterator[bool]:
    print("| Reader | Bomb | Exit | CPU s | Peak MB | Message |\n" + "| --- " * 6 + "|")
    for reader, name, parts in bombs():
        with tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(
                [sys.executable, "-m", "batchscope", *_COMMANDS[reader], "/dev/stdin"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
                preexec_fn=_cap,
            )
            assert child.stdin
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.writelines(parts)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            errors.seek(0)
            said = re.findall(r"(?m)^(?:error: |In |\w*Error)(.{0,120})", errors.read().decode()) or [""]
        figures = f"{child.returncode} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1e3:.0f}"
        print(f"| {reader} | {name} | {figures} | {said[-1]} |", flush=True)
        yield child.returncode == InputError.exit_status


def _cpu_s(call: Callable[[], object]) -> float:
    start_s = time.process_time()
    with contextlib.suppress(InputError):
        call()
    return time.process_time() - start_s


def measure_files() -> Iterator[bool]:
    print("| File | kB | CPU s | At a quarter of the size |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input"
        for name, read, build, size in crafted():
            times_s = []
            for each in (size // _STEP, size):
                size_bytes = path.write_bytes(build(each).encode() + b"\n")
                times_s.append(_cpu_s(partial(read, path)))
            print(f"| {name} | {size_bytes / 1e3:,.0f} | {times_s[1]:.2f} | {times_s[0]:.2f} |", flush=True)
            yield times_s[1] < _MOST_GROWTH * times_s[0] + _NOISE_S


def patterns() -> Iterator[tuple[str, re.Pattern[Any], bool]]:
    """Modules' constants and inline literals, with whether each is tried only at a text's start."""
    tops = ("analysis", "loadgen", "engine", "batchscope")
    for path in (path.relative_to(_ROOT) for top in tops for path in (_ROOT / top).rglob("*.py")):
        source = (_ROOT / path).read_text()
        for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
            found = re.fullmatch(r"re\.(?!compile|escape)(\w+)", ast.unparse(call.func))
            if found and isinstance(call.args[0], ast.Constant):
                yield f"{path}:{call.lineno}", re.compile(call.args[0].value), "match" in found[1]
        if re.search(r"re\.compile\(|\bpattern\(", source) and "locust" not in path.name:
            module = ".".join(("batchscope", *path.with_suffix("").parts[path.parts[0] == "batchscope" :]))
            for name, value in vars(importlib.import_module(module)).items():
                if isinstance(value, re.Pattern):
                    yield (
                        f"{path}:{name}",
                        value,
                        not re.search(rf"\b{name}\.(search|find|sub|split)", source),
                    )


def example(tree: Any, rng: random.Random) -> str:
    """Text that a parsed pattern is likely to match."""
    text = ""
    for operation, part in tree:
        match str(operation):
            case "LITERAL" | "RANGE":
                text += chr(part if isinstance(part, int) else part[0])
            case "CATEGORY":
                text += " " if "SPACE" in str(part) else "1"
            case "IN":
                text += example([rng.choice(part)], rng)
            case "BRANCH" | "SUBPATTERN":
                text += example(rng.choice(part[1]) if len(part) == 2 else part[3], rng)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                text += "".join(
                    example(part[2], rng) for _ in range(min(part[1], part[0] + rng.randint(0, 1)))
                )
            case "ANY" | "NOT_LITERAL" | "NEGATE":
                text += rng.choice(_SIGNS)
    return text


def _pumped_s(pattern: re.Pattern[Any], is_anchored: bool, size: int, pump: tuple[str, str]) -> float:
    text = pump[0] + repeated(pump[1], size) + "\0"
    data = text.encode() if isinstance(pattern.pattern, bytes) else text
    return _cpu_s(partial(pattern.fullmatch if is_anchored else pattern.findall, data))


def measure_patterns() -> Iterator[bool]:
    """Repeats parts of what each pattern matches, and times the worst at two sizes."""
    rng, times_s = random.Random(0), {}
    for place, pattern, is_anchored in patterns():
        tree, pumps = re._parser.parse(pattern.pattern, pattern.flags), []  # type: ignore[attr-defined]
        for text in (example(tree, rng) or "a" for _ in range(400)):
            start = rng.choice([0, rng.randrange(len(text)), rng.randrange(len(text))])
            pumps.append(
                (text[:start], text[start : start + rng.choice([1, 1, 2, rng.randint(1, len(text))])])
            )
        time_s = partial(_pumped_s, pattern, is_anchored)
        worst = max(pumps, key=partial(time_s, 500))
        size = 20_000 if time_s(500, worst) < 5e-3 else 1000  # a cubic one would never end
        small_s, large_s = (min(time_s(n, worst) for _ in range(3)) for n in (size // _STEP, size))
        times_s[place] = large_s / size * 1e6
        if not (is_linear := large_s < _MOST_GROWTH * small_s + _NOISE_S / 50):
            print(f"{place} is not linear on {worst}: {small_s:.3f} s, then {large_s:.3f} s")
        yield is_linear
    slowest = max(times_s, key=times_s.__getitem__)
    print(f"{len(times_s)} patterns. The slowest is {slowest}, at {times_s[slowest]:.1f} s for a MB.")


def main() -> None:
    parts = {"bombs": measure_bombs, "files": measure_files, "patterns": measure_patterns}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    failures = 0
    for name in [only] if only else parts:
        failures += sum(not passed for passed in parts[name]())
        print()
    if failures:
        raise SystemExit(f"{failures} of these failed.")


if __name__ == "__main__":
    main()
