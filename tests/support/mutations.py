"""Seeded damage to valid input: what cuts, bad pastes and careless edits do, and worse."""

import copy
import os
import random
import re

NUMBERS = [
    *b"0 0 0 0.0 1 1 2 -1 0.5 1e-99 1e99 1e999 NaN inf 1,000 1.000 null 9223372036854775808".split(),
    *(b"", b"9" * 9, b"9" * 15, b"9" * 18, b"9" * 5000, b"1" + b"_000" * 120, "\u0663\u00b2".encode()),
]
SCRAPS = [
    *(bytes([byte]) for byte in b"\"'\\{}[]():,;|&#$*=-. \t\r\n\0\xff"),
    *(b"${A:=", b"$((1/", b"&a ", b"*a", b"<<: ", b"!!int ", b"!!set ", b"!!timestamp ", b"? ", b"\n---\n"),
    *(b'"\\ud800"', b'"\\UFFFFFFFF"', b'"\\0"', b"[" * 1200, "\ufeff\u2028\u00b2".encode()),
]
VALUES = [
    None,
    True,
    0,
    0,
    1,
    -1,
    0.5,
    1e-300,
    1e15,
    1e300,
    10**30,
    "",
    "x",
    "nan",
    "inf",
    "\ud800",
    [],
    [0],
    {},
]
_NUMBER = re.compile(rb"\d+(?:\.\d+)?")


def rngs(count):
    """FUZZ_ROUNDS in the environment multiplies their number."""
    return map(random.Random, range(count * int(os.environ.get("FUZZ_ROUNDS", "1"))))


def mutate(data, rng, others=()):
    """One to four changes. `others` give text to splice in."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        end, kind = start + rng.choice([0, 1, 5, 60]), rng.randrange(8)
        if kind < 3 and (numbers := list(_NUMBER.finditer(data))):
            found, new = rng.choice(numbers), rng.choice(NUMBERS)
            start, end = found.span()
            if kind == 0 and len(new) < 30:  # in every line that has that field
                label = data[max(0, start - 8) : start]
                data = re.sub(re.escape(label) + _NUMBER.pattern, lambda _, text=label + new: text, data)
                continue
        elif kind < 5:
            new = rng.choice(SCRAPS)
        elif kind == 5:
            lines = rng.choice([data, *others]).splitlines(keepends=True) or [b""]
            start = end = data.rfind(b"\n", 0, start) + 1
            new = b"".join(lines[rng.randrange(len(lines)) :][: rng.choice([1, 3, 30])])
        else:
            new, end = b"", rng.choice([end, end, data.find(b"\n", start) + 1 or len(data), len(data)])
        data = data[:start] + new + data[end:]
    return data


def renumber(data, rng):
    """It still parses, so it reaches the causes, with figures that contradict each other."""
    share, extremes = rng.choice([0.02, 0.1, 0.4]), [b"0", b"0", b"1", b"2", b"100", b"9" * 9, b"9" * 15]
    extremes += rng.choice([[], [b"1e-99", b"1e99", b"0.0001"]])
    by_label = {}

    def change(found):
        label = data[max(0, found.start() - 10) : found.start()]
        new = by_label.setdefault(label, rng.choice(extremes) if rng.random() < share else None)
        return new if new and rng.random() < 0.9 else found[0]

    return _NUMBER.sub(change, data)


def mutate_value(value, rng):
    """A copy of decoded JSON or YAML, with one to three members replaced or removed."""
    value = copy.deepcopy(value)
    places, queue = [], [value]
    for parent in queue:
        for key in parent if isinstance(parent, dict) else range(min(3, len(parent))):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                queue.append(parent[key])
    for parent, key in rng.sample(places, min(len(places), rng.choice([1, 1, 3, len(places) // 40 + 1]))):
        if isinstance(parent, dict) and rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = rng.choice(VALUES)
    return value
