"""Triton's config.pbtxt: one model's, several pasted together, or a fragment."""

import re
from bisect import bisect_left

from batchscope.analysis.formats.documents.document import Document
from batchscope.analysis.formats.documents.shell import Word
from batchscope.analysis.formats.options import count
from batchscope.analysis.servers.triton import SERVER
from batchscope.records.server_log import ServerKind

_COMMENT = re.compile(r'^((?:[^"#\n]|"[^"\n]*")*)#.*', re.MULTILINE)
# An input's or a step's name is inside braces, and so never first on a line after a model's last one.
_STRUCTURE = re.compile(r'"[^"\n]*"|[{}\[\]]|\bname\s*:\s*"([^"\n]*)"')
_PARAMETER = re.compile(r'key\s*:\s*"(\w+)"[\s,;]*value[\s:]*\{\s*string_value\s*:\s*"([^"\n]*)"')
_DECOUPLED = re.compile(r"\bdecoupled\s*:\s*(\w+)")
_INSTANCES = re.compile(r"\binstance_group[\s:\[]*\{[^{}]{0,400}?\bcount\s*:\s*(\d+)")
_SIGNS = re.compile(r"string_value\s*:|instance_group|ensemble_scheduling")


def read_pbtxt(document: Document) -> None:
    text = document.text
    if not _SIGNS.search(text):
        return
    text = _COMMENT.sub(r"\1", text)
    models, first_line = _find_models(text), 1
    for (name, start), (_, end) in zip(models, [*models[1:], ("", len(text))], strict=True):
        _read_model(document, name, text[start:end], first_line)
        first_line += text.count("\n", start, end)


def _find_models(text: str) -> list[tuple[str, int]]:
    models, depth = [("", 0)], 0
    for token in _STRUCTURE.finditer(text):
        depth = max(0, depth + (token[0] in "{[") - (token[0] in "}]"))
        if token[1] is not None and not depth:
            models.append((token[1], token.start()))
    return models


def _read_model(document: Document, name: str, text: str, first_line: int) -> None:
    breaks = [found.start() for found in re.finditer("\n", text)]

    def word(found: re.Match[str], group: int) -> Word:
        return Word(found[group], first_line + bisect_left(breaks, found.start(group)))

    server = ServerKind.TRITON
    # An unfilled ${...} is normal: the backend warns, and takes the default.
    given = {
        found[1]: word(found, 2) for found in _PARAMETER.finditer(text) if "$" not in found[2] and found[2]
    }
    if "ensemble_scheduling" in text:
        document.state(server, "", "frontend_optional", True, first_line)
    elif "bls" in name or "accumulate_tokens" in text:
        if instances := _INSTANCES.search(text):
            document.state(server, "", "frontend_limit", count(instances[1]), word(instances, 1).line)
    elif not re.search("p(?:re|ost)processing", name):
        if "gpt_model_type" in given:
            document.state(server, "", "launched", True, given["gpt_model_type"].line)
        if given and (decoupled := _DECOUPLED.search(text)):
            given["decoupled"] = word(decoupled, 1)
        document.state_options(server, "", SERVER.options, given)
        for ignored in sorted(given.keys() & {"max_batch_size", "max_num_tokens"}):
            place = document.collector.origin(given[ignored].line).place
            document.notes.append(f"the backend ignores {ignored} at {place}: only an engine's build sets it")
    if first_line in document.taken or any(found.line in document.taken for found in given.values()) or name:
        document.taken.update(range(first_line, first_line + text.rstrip().count("\n") + 1))
