"""Settings from commands that launch, build, configure or load a server."""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from batchscope.analysis.formats.documents.command_line import keep_command
from batchscope.analysis.formats.documents.document import Document
from batchscope.analysis.formats.documents.shell import MOST_VARIABLES, Command, Shell, Word
from batchscope.analysis.formats.options import CLIENT_OPTIONS, count, normal_name
from batchscope.analysis.servers import KNOWN, SERVERS
from batchscope.analysis.servers.base import Job, ServerDefinition
from batchscope.perf.models import nearest_name
from batchscope.records.safe_yaml import MOST_ADDED_BYTES
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import Origin, Precedence
from batchscope.records.text import spell_size

_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:[= ](.*))?", re.DOTALL)
_ANY_FLAG = re.compile(r"(?:^|[\s\"'])--?[a-z]|fill_template|(?i:ollama)|LLAMA_ARG_", re.MULTILINE)
_VARIABLE = re.compile(r"(?:--env=)?([A-Z_][A-Z\d_]*)=(.*)", re.DOTALL)
_HIDDEN_FLAGS = re.compile(r"\$\W?(?:\w*(?:ARG|OPT|FLAG|PARAM)|[@*])|^\.\.\.$", re.IGNORECASE)
_ENDPOINT = re.compile(r"/v2/models/([\w.-]+)/(?:versions|generate|infer)")
_BODY_LIMIT = re.compile(r"\b(?:max_tokens|max_new_tokens|n_predict|max_completion_tokens)\W{1,4}(\d{1,9})")
_SHORT_CLIENT_FLAGS = {"c": "clients", "u": "clients", "o": "output_len"}
_LEAST_PROSE_WORDS = 4
_MOST_NESTING = 3
_LONGEST_LIST = 8000  # characters


_LOAD_TOOLS = (
    r"vllm bench serve|sglang\.(?:bench_serving|benchmark\.(?:serving|server_traffic))"
    r"|curl|hey|ab|wrk|oha|k6|locust|genai-perf|aiperf|perf_analyzer|guidellm|evalscope|inference-benchmarker"
    r"|\S{0,60}(?:bench|client|load_?test|stress|run_generation)\S{0,60}\.py"
)


class _Program(NamedTuple):
    job: Job
    server: ServerDefinition
    words: re.Pattern[str]  # matches from the start of a word, and may look at the next


_PROGRAMS = [
    _Program(job, server, re.compile(rf"(?:\S{{0,300}}[/\\=])?(?:{words})(?:\.exe)?(?:\s|$)"))
    for server in SERVERS.values()
    for words, job in (server.programs if server in KNOWN else {_LOAD_TOOLS: Job.LOAD}).items()
]


def server_with(options: Iterable[str]) -> ServerDefinition | None:
    """Where no known program is named, some options tell whose the others are."""
    return next((server for server in KNOWN if server.telltales.intersection(options)), None)


class LaunchReader:
    def __init__(self, document: Document) -> None:
        self._document = document
        text = "\n".join(document.lines)  # a version may be named anywhere
        self._version_of = functools.cache(lambda server: SERVERS[server].find_version(text))
        self._background_requests = 0

    def read_script(self) -> None:
        text, shell = self._document.text, Shell(self._document.expansion)
        if _ANY_FLAG.search(text):
            for command in shell.commands(text, 1):
                self.read(command)
            self._document.taken.update(shell.assignments.values() if self._document.taken else ())
        if self._document.expansion.is_spent:
            self._document.problems.append(
                f"its variables and aliases add over {spell_size(MOST_ADDED_BYTES)}, which is the limit, so "
                "later ones are not filled in"
            )

    def read(self, command: Command, depth: int = 0) -> bool:
        # A Dockerfile or a Python script gives the words as a list.
        words = [replace(w, text=w.text.strip("[],")) for w in command.words if w.text.strip("[],")]
        environment = command.environment | _passed_variables(words)
        for word in words:  # the text of `bash -c`
            if depth < _MOST_NESTING and " -" in word.text and not word.text.startswith(("-", "{")):
                shell = Shell(
                    self._document.expansion, {name: value.text for name, value in environment.items()}
                )
                inner = [
                    self.read(Command(part.words, environment | part.environment), depth + 1)
                    for part in shell.commands(word.text, word.line)
                ]
                if any(inner):
                    return True
        if not self._read_words(words, environment, command.copies_at_once):
            return False
        self._document.taken.update(range(words[0].line, words[-1].line + 1))
        return True

    def _read_words(self, words: list[Word], environment: dict[str, Word], copies_at_once: int) -> bool:
        program, at = _find_program(words)
        flags, loose = _split_flags(words[at:])
        if program is None:
            server = server_with(flags)
            return server is not None and self._document.state_options(server.kind, "", server.options, flags)
        before_redirection = itertools.takewhile(lambda word: ">" not in word.text, loose)
        if sum(word.text.isalpha() for word in before_redirection) >= _LEAST_PROSE_WORDS + 2 * (
            "bench" in words[at].text
        ):
            return False
        if program.job is Job.FILL_TEMPLATE:
            return self._read_template(words[at:])
        if program.job is Job.LOAD:
            return self._read_load(words, flags, copies_at_once)
        named = {name.lower(): value for name, value in environment.items()}
        if (prefix := program.server.environment_prefix) is not None:
            flags = {
                name.removeprefix(prefix): v for name, v in named.items() if name.startswith(prefix)
            } | flags
        is_sentence = not any(re.search(r"[/:$\d]", word.text) for word in words[at + 1 :])
        is_whole = at == 0 and program.words.fullmatch(" ".join(word.text for word in words)) and words[1:]
        if not flags and is_sentence and not is_whole:
            return False
        flags |= {name: value for name, value in named.items() if name.startswith("nccl_")}
        self._read_server(program, words[at], flags, loose)
        if line := keep_command(words, at, environment):
            self._document.state(
                program.server.kind, f"line {words[at].line}", "command", line, words[at].line
            )
        if program.job is Job.SERVE_AND_LOAD:
            self._read_load(words, flags, 0)
        return True

    def _read_server(self, program: _Program, name: Word, flags: dict[str, Word], loose: list[Word]) -> None:
        document, server, part = self._document, program.server.kind, f"line {name.line}"
        builds = program.job is Job.BUILD
        document.state_options(server, part, program.server.build_options or program.server.options, flags)
        if model := next(filter(None, (nearest_name(word.text) for word in loose)), None):
            document.state(server, part, "model", model, name.line)
        version = program.server.find_version(name.text) or self._version_of(server)
        document.state(server, part, "version", version, name.line)
        hidden = "config" in flags or any(_HIDDEN_FLAGS.search(word.text) for word in loose)
        if not hidden and not name.text.endswith("build.py"):
            document.state(server, part, "engine_built" if builds else "launched", True, name.line)

    def _read_template(self, words: list[Word]) -> bool:
        pairs = {
            name: Word(value, word.line)
            for word in words
            for name, value in re.findall(r"(?:^|,)(\w+):([^,]*)", word.text)
        }
        self._document.state_options(ServerKind.TRITON, "", SERVERS[ServerKind.TRITON].options, pairs)
        if "batching_strategy" in pairs:
            self._document.state(ServerKind.TRITON, "", "launched", True, pairs["batching_strategy"].line)
        if any("ensemble" in word.text for word in words):
            self._document.state(ServerKind.TRITON, "", "frontend_optional", True, words[0].line)
        return bool(pairs)

    def _read_load(self, words: list[Word], flags: dict[str, Word], copies_at_once: int) -> bool:
        document, line, text = self._document, words[0].line, " ".join(word.text for word in words)
        before = len(document.collector.settings(ServerKind.ANY, "").origins)
        is_paced = flags.get("request_rate", Word("inf", line)).text != "inf"
        if is_paced:  # its concurrency is then only a cap
            flags = {name: word for name, word in flags.items() if "concurren" not in name}
        if "curl" not in text:
            flags = flags | {
                _SHORT_CLIENT_FLAGS[name]: flags[name] for name in _SHORT_CLIENT_FLAGS.keys() & flags
            }
            document.state_options(ServerKind.ANY, "", CLIENT_OPTIONS, flags)
        if limit := _BODY_LIMIT.search(text):
            document.state(ServerKind.ANY, "", "output_tokens", count(limit[1]), line)
        self._background_requests += copies_at_once
        parallel = re.search(r"\b(?:xargs\b.{0,40}? -P|parallel\b.{0,40}? -j) ?(\d{1,6})", text)
        if parallel or (copies_at_once and self._background_requests > 1):
            clients = int(parallel[1]) if parallel else self._background_requests
            document.state(ServerKind.ANY, "", "clients", clients or None, line)
        if "num_prompts" in flags and not is_paced:
            place = document.collector.origin(flags["num_prompts"].line).place
            origin = Origin(place, Precedence.DEFAULT, "all the prompts are sent at once by")
            document.collector.state(
                ServerKind.ANY, "", {"clients": count(flags["num_prompts"].text)}, origin
            )
        if endpoint := _triton_model(text, flags):
            document.state(ServerKind.ANY, "", "uses_frontend", "bls" in endpoint, line)
        return bool(copies_at_once) or len(document.collector.settings(ServerKind.ANY, "").origins) > before


def _find_program(words: list[Word]) -> tuple[_Program | None, int]:
    """The last that is named: a container's image comes before the program that it runs."""
    texts = [word.text for word in words]
    found: tuple[_Program | None, int] = None, 0
    for at in range(len(words)):
        if texts[at].startswith("-") or (
            found[0] and texts[at - 1].startswith("-") and texts[at - 1] != "-m"
        ):
            continue
        text = " ".join(texts[at : at + 3])
        found = next(((program, at) for program in _PROGRAMS if program.words.match(text)), found)
    return found


def _split_flags(words: list[Word]) -> tuple[dict[str, Word], list[Word]]:
    """Each flag with its value, which is empty for a switch; and the words that belong to none."""
    flags: dict[str, Word] = {}
    loose: list[Word] = []
    name = None
    for word in words:
        if flag := _FLAG.fullmatch(word.text):
            flags[normal_name(flag[1])] = Word(flag[2] or "", word.line)
            name = normal_name(flag[1]) if flag[2] is None else None
        elif name and not re.match(r"\d?[<>]|&>", word.text) and not _HIDDEN_FLAGS.search(word.text):
            so_far = flags[name].text
            is_item = word.text.isdecimal() or (name.startswith("lora_") and not word.text.isalpha())
            if so_far and not (is_item and len(so_far) < _LONGEST_LIST):
                name = None
                loose.append(word)
            else:  # a list, as of graph sizes or adapters, runs on
                flags[name] = Word(f"{so_far} {word.text}".strip(), flags[name].line)
        else:
            name = None
            loose.append(word)
    return flags, loose


def _passed_variables(words: list[Word]) -> dict[str, Word]:
    """Those that docker, env or sudo hands to the program."""
    pairs = (
        (found[1], Word(found[2], word.line)) for word in words if (found := _VARIABLE.fullmatch(word.text))
    )
    return dict(itertools.islice(pairs, MOST_VARIABLES))


def _triton_model(text: str, flags: dict[str, Word]) -> str | None:
    if found := _ENDPOINT.search(text):
        return found[1]
    named = next((flags[name].text for name in ("model_name", "m", "model") if name in flags), "")
    if re.search("bls|ensemble|tensorrt_llm", named):
        return named
    return "ensemble" if re.search("end_to_end_grpc_client|inflight_batcher_llm_client", text) else None
