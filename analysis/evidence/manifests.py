"""YAML: compose files, Kubernetes manifests, and the option files that servers read."""

import re
import textwrap
from collections.abc import Iterator

import yaml

from batchscope.analysis.evidence.launch import LaunchReader, server_with
from batchscope.analysis.formats.documents.document import Document
from batchscope.analysis.formats.documents.shell import MOST_VARIABLES, Command, Shell, Word
from batchscope.analysis.formats.options import CLIENT_OPTIONS, count, normal_name
from batchscope.analysis.servers import KNOWN, SERVERS
from batchscope.records.safe_yaml import Loader, PastLimit
from batchscope.records.server_log import ServerKind

_KEY = re.compile(r"\s*(?:- )?[\"']?[\w./-]+[\"']?:(?:\s|$)")
_COMMAND_KEYS = ("image", "entrypoint", "command", "args", "extraargs")
_WANTED = {
    *_COMMAND_KEYS,
    "max_kv_tokens",
    "concurrency",
    *(name for server in KNOWN for name in server.telltales),
}
_NESTED_ONLY = "cuda_graph_config"  # its max_batch_size is not the engine's


def read_manifests(document: Document, launches: LaunchReader) -> None:
    for first, last in _segments(document.lines):
        text = textwrap.dedent("\n".join(document.lines[first - 1 : last]).expandtabs(2))
        try:
            # Nodes, not objects: they have line numbers, and no tag is ever constructed.
            roots = list(Loader(text, document.expansion).roots())
        except yaml.YAMLError as error:
            if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
                why = f"skipped, as {error.problem}" if isinstance(error, PastLimit) else "not valid YAML"
                document.problems.append(f"line {first + mark.line} is {why}")
            continue
        read = [_Manifest(document, launches, first).read(root) for root in roots]
        if any(read):
            document.taken.update(range(first, last + 1))


def _segments(lines: list[str]) -> Iterator[tuple[int, int]]:
    """The runs of lines that look like YAML and have a key that we know, among whatever else was pasted."""
    first, wanted = 0, False
    for number, line in enumerate([*lines, "."], 1):
        if key := _KEY.match(line):
            first = first or number
            wanted |= normal_name(key[0].strip("-: \t\"'")) in _WANTED
        elif first and line.strip() and not line.startswith((" ", "\t", "- ", "#", "---")):
            if wanted:
                yield first, number - 1
            first, wanted = 0, False


class _Manifest:
    def __init__(self, document: Document, launches: LaunchReader, first_line: int) -> None:
        self._document, self._launches, self._first_line = document, launches, first_line

    def read(self, root: yaml.Node) -> bool:
        options: dict[str, Word] = {}
        launched = False
        for parent, entries in _mappings(root):
            if entries.keys() & {*_COMMAND_KEYS}:
                launched |= self._read_container(entries)
            for key, node in entries.items():
                name = f"{parent}.{key}" if parent == _NESTED_ONLY and "size" in key else key
                items = node.value if isinstance(node, yaml.SequenceNode) else [node]
                text = " ".join(item.value or "null" for item in items if isinstance(item, yaml.ScalarNode))
                options.setdefault(name, Word(text or "{}", self._line(node)))
        if launched and (replicas := options.get("replicas")) and (count(replicas.text) or 0) > 1:
            self._document.state(ServerKind.ANY, "", "replicas", count(replicas.text), replicas.line)
        return launched or self._read_options(options)

    def _read_options(self, options: dict[str, Word]) -> bool:
        is_scenario = {"load", "engine"} <= options.keys()
        server = SERVERS[ServerKind.BATCHSCOPE] if is_scenario else server_with(options)
        asked = (is_scenario or not server) and self._document.state_options(
            ServerKind.ANY, "", CLIENT_OPTIONS, options
        )
        return self._document.state_options(server.kind, "", server.options, options) if server else asked

    def _read_container(self, entries: dict[str, yaml.Node]) -> bool:
        environment = self._environment(entries.get("environment") or entries.get("env"))
        variables = {name: word.text for name, word in environment.items()}
        words: list[Word] = []
        for node in (entries[key] for key in _COMMAND_KEYS if key in entries):
            is_list = isinstance(node, yaml.SequenceNode)
            for item in node.value if is_list else [node]:
                if not isinstance(item, yaml.ScalarNode):
                    continue
                line = self._line(item) + (item.style in ("|", ">"))
                if is_list and " " in item.value.strip():  # a script, or a flag with its value
                    words.append(Word(item.value, line))
                else:
                    commands = Shell(self._document.expansion, variables).commands(
                        item.value.replace("$$", "$"), line
                    )
                    words += [word for command in commands for word in command.words]
        return bool(words) and self._launches.read(Command(words, environment))

    def _environment(self, node: yaml.Node | None) -> dict[str, Word]:
        pairs: list[tuple[object, object, int]] = []
        if isinstance(node, yaml.MappingNode):
            pairs = [(key.value, value.value, self._line(value)) for key, value in node.value]
        for item in node.value if isinstance(node, yaml.SequenceNode) else []:
            if isinstance(item, yaml.ScalarNode):
                name, _, value = item.value.partition("=")
                pairs.append((name, value, self._line(item)))
            elif {"name", "value"} <= (entries := _entries(item)).keys():
                pairs.append((entries["name"].value, entries["value"].value, self._line(entries["value"])))
        return {
            name: Word(Shell(self._document.expansion).fill(value), line)
            for name, value, line in pairs[:MOST_VARIABLES]
            if isinstance(name, str) and isinstance(value, str)
        }

    def _line(self, node: yaml.Node) -> int:
        return self._first_line + int(node.start_mark.line)


def _entries(node: yaml.Node) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return {normal_name(key.value): value for key, value in pairs if isinstance(key, yaml.ScalarNode)}


def _mappings(root: yaml.Node) -> Iterator[tuple[str, dict[str, yaml.Node]]]:
    """Each mapping once, outer ones first, with the key that it stands under."""
    queue, seen = [("", root)], set()
    for parent, node in queue:
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            queue += [(parent, item) for item in node.value]
        elif entries := _entries(node):
            yield parent, _entries(entries["<<"]) | entries if "<<" in entries else entries
            queue += [(key, value) for key, value in entries.items() if not key.startswith("x_")]
