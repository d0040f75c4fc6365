"""Score the diagnosis and its fixes on real servers: python -m benchmarks.real_servers

docs/accuracy.md has the results. A run that was stopped goes on where it was.

The seed draws the stand-in's speed, the lengths, the load, and how hard the faulty setting binds. A closed
loop has 8 s at one client and 8 s at 16 to 44, or at up to 12 on a real model. An open loop has 12 s at more
than the faulty server can serve. vLLM logs every 2 s, not every 10, so that these leave several lines.

Each case is diagnosed from the run folder with the launch command, from the log alone, and from scrapes
taken every 2 s. The first finding's `command`, or else its `change`, is applied to a new server under the
same load. A finding with no change does not help, and a range counts only where there is a change. If no
advice helps, the known cure is applied, to prove that the fault is one.

A stand-in sleeps for a fixed time a step and for each token in it, whatever the context. SGLang's pool is
real memory, so a fix that removes its cap takes most of what the machine has free.

In a replay, advice that was never measured is judged by a measured change of the same setting.
"""

import argparse
import fnmatch
from pathlib import Path

from benchmarks.commands import print_table
from benchmarks.real_servers.cases import draw_cases
from benchmarks.real_servers.cliffs import cliff_of
from benchmarks.real_servers.conversations import draw_conversations
from benchmarks.real_servers.fleets import draw_fleets
from benchmarks.real_servers.loop import close_the_loop
from benchmarks.real_servers.recording import Store
from benchmarks.real_servers.score import Answer, answers, scoreboard
from tests.servers.install import Unavailable

_DRAWS = (draw_cases, draw_fleets, draw_conversations)
_HEADERS = {
    "": ["From", "The sweep", "The log alone", "The scrapes alone"],
    "fleet": ["Fleets, from", "The sweep", "The logs alone", "Prometheus alone"],
    "turns": ["Conversations, from", "The sweep", "The logs alone", "The scrapes alone"],
}


def _group_of(answer: Answer) -> str:
    group = answer.recording.case.name.partition("-")[0]
    return group if group in _HEADERS else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of cases' names, such as 'vllm-*'")
    parser.add_argument("--out", type=Path, help="for the recordings (default: runs/real-servers-SEED)")
    parser.add_argument("--replay", type=Path, metavar="FOLDER", help="score these recordings; start nothing")
    arguments = parser.parse_args()
    store = Store(arguments.replay or arguments.out or Path(f"runs/real-servers-{arguments.seed}"))
    cases = {} if arguments.replay else {case.name: case for draw in _DRAWS for case in draw(arguments.seed)}
    if not (names := fnmatch.filter(cases or store.names(), arguments.only)):
        parser.error(f"no case is named like {arguments.only}" + f" in {store.path}" * (not cases))
    given: list[Answer] = []
    for name in names:
        try:
            if cases:
                close_the_loop(cases[name], store)
        except Unavailable as why:
            print(f"{name} is skipped: {why}")
            continue
        if store.read(name).case.crosses_cliff:
            print(f"{name}: {cliff_of(store, name)}", flush=True)
            continue
        for answer in answers(store, name):
            given.append(answer)
            print(answer, flush=True)
    for group, header in _HEADERS.items():
        if some := [each for each in given if _group_of(each) == group]:
            print()
            print_table(header, scoreboard(some))


if __name__ == "__main__":
    main()
