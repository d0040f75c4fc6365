"""Keep a launch command so that it can be shown again, with nothing in it that may be a secret."""

import itertools
import re
import shlex

from batchscope.analysis.formats.documents.shell import Word
from batchscope.records.server_settings import CommandLine

_WRAPPER = re.compile(
    r"(?:\S*/)?(?:python[\d.]*|docker|podman|apptainer|singularity|env|exec|nohup|sudo|uvx?|srun|mpirun"
    r"|numactl|taskset|nice)"
)
_ASSIGNMENT = re.compile(r"((?:--env=)?([A-Za-z_]\w*)=)(.*)", re.DOTALL)
_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_MOST_WORDS = 1000
# A variable may be anybody's, so only the servers' own and the drivers' are shown.
_KNOWN_VARIABLE = re.compile(r"(?:VLLM|SGLANG|SGL|OLLAMA|LLAMA_ARG|TRTLLM|NCCL|GLOO|CUDA|PYTORCH)_|MODEL_ID$")
_PLAIN = re.compile(r"[\d.,:]{0,21}(?<!\d{8})|[A-Za-z]{1,5}|[~.]{0,2}/[\w./:-]*|\$\{?\w+\}?")
_SECRET_NAME = re.compile(
    r"(?i)(?<![a-z])(?:(?:api)?keys?|token|secrets?|pass(?:word|wd|phrase)?|auth\w*|credentials?|headers?|hft)"
    r"(?![a-z])"
)
# Letters and digits that alternate as no name's do, a long run of them, or a URL's user or query.
_SECRET_SHAPE = re.compile(r"(?=[^\W_]{8})[^\W_]{0,40}?(?:\d+[A-Za-z]+){2}|[^\W_]{20}|://\S{0,300}[@?]")


def keep_command(words: list[Word], at: int, environment: dict[str, Word]) -> CommandLine | None:
    """`at` is the program's place. None for what a shell would not run: a manifest's list, or a cut paste."""
    if len(words) > _MOST_WORDS or any(
        not w.quoted or w.quoted.endswith(",") or w.text == "..." for w in words
    ):
        return None
    # What stands before it may be a prompt, a log's prefix or a sentence.
    first = next((n for n, word in enumerate(words[:at]) if _WRAPPER.fullmatch(word.text)), at)
    if first == at and not re.fullmatch(r"[\w./~$-]*/[\w-]+|[\w-]+", words[at].text):
        return None
    before = itertools.takewhile(lambda word: _ASSIGNMENT.fullmatch(word.text), reversed(words[:first]))
    exported = [Word(f"{name}={x.text}", x.line, x.quoted) for name, x in environment.items() if x.quoted]
    variables = {word.text.partition("=")[0]: word for word in [*exported, *reversed(list(before))]}
    return CommandLine(
        wrapper=_shown([*variables.values(), *words[first:at]], in_wrapper=True),
        arguments=_shown(words[at:], in_wrapper=False),
    )


def _shown(words: list[Word], *, in_wrapper: bool) -> tuple[str, ...]:
    shown, flag = [], ""
    for word in words:
        assert word.quoted
        if in_wrapper and (found := _ASSIGNMENT.fullmatch(word.text)):
            lead, name, value = found.groups()
            is_safe = bool(_KNOWN_VARIABLE.match(name) or _PLAIN.fullmatch(value))
            # A shell takes a word for an assignment only if its name is bare.
            quoted = word.quoted if word.quoted.startswith(lead) else lead + shlex.quote(value)
        elif found := _FLAG.fullmatch(word.text):
            flag = name = found[1]
            lead, value, is_safe, quoted = f"{name}=", found[2] or "", True, word.quoted
        else:
            lead, name, value, is_safe, quoted = "", flag, word.text, True, word.quoted
            flag = "" if in_wrapper or word.quoted.startswith((">", "2>", "&>")) else flag
        is_variable = re.fullmatch(r"\$\{?\w+\}?", value) and "$" in quoted and "'" not in quoted
        if (
            not value
            or is_variable
            or (is_safe and not _may_be_secret(name, value + quoted * ("$" in quoted)))
        ):
            shown.append(quoted)
        else:  # the shell refuses to run it until the variable is set
            variable = re.sub(r"\W", "_", name.lstrip("-") or "model").upper()
            shown.append(f'{lead}"${{{variable}:?}}"')
    return tuple(shown)


def _may_be_secret(name: str, value: str) -> bool:
    inner_names = re.findall(r"""([\w-]{1,80})["']?\s*[:=]""", value)
    is_path = value.startswith(("/", "./", "../", "~/"))
    return any(map(_SECRET_NAME.search, [name, *inner_names])) or bool(
        not is_path and _SECRET_SHAPE.search(value)
    )
