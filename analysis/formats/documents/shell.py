"""Split pasted shell text into commands, with variables filled in. Nothing is ever run.

`shlex` gives no line numbers, expands nothing, and fails on the first apostrophe in the prose around a paste.
"""

import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchscope.records.safe_yaml import ExpansionBudget

_TOKEN = re.compile(
    r"""(?P<space>[ \t\r\xa0]+|[\\^][ \t\r]*\n|[ \t]`[ \t\r]*\n)
    |(?P<comment>\#[^\n]*)
    |(?P<array>\w+\+?=\((?!\()[^()]{0,8000}\))
    |(?P<end>&&|\|\||[;|&\n`])
    |(?P<word>(?:
        \$\(\([^\n]{0,200}?\)\)|\$\([^()\n]{0,200}\)|\$\{[^{}\n]{0,200}\}|[<>]&\d?|&>
        |"(?:\\.|[^"\\]){0,8000}"|(?<![A-Za-z])'[^']{0,8000}'|\\[^\s]|[^\s;|&`\\]
    )+)
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_PART = re.compile(
    r""""((?:\\.|[^"\\])*)"|(?<![A-Za-z])'([^']*)'|((?:\\.|[^"']|(?<=[A-Za-z])')+|.)""", re.DOTALL
)
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?:\[[@*]\])?(?::?([-=])([^{}]*))?\}|\((\w+)\)|([A-Za-z_]\w*))")
_ARITHMETIC = re.compile(r"\$\(\(([\w\s*+/]{1,200})\)\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARING = ("export", "local", "readonly", "declare", "set", "ENV", "ARG")
_OPENING = ("do", "then", "else", "{", "(", "$", ">")
_LONGEST_VALUE = 1 << 14
_MOST_COPIES = 10**9
MOST_VARIABLES = 500  # of an environment, which each command gets a copy of


@dataclass(frozen=True)
class Word:
    text: str
    line: int
    quoted: str | None = None  # for a shell, if it was read from a script


@dataclass
class Command:
    words: list[Word]
    environment: dict[str, Word] = field(default_factory=dict)
    copies_at_once: int = 0  # if it is sent to the background; more than 1 in a loop


class Shell:
    def __init__(self, expansion: ExpansionBudget, variables: dict[str, str] | None = None) -> None:
        self._expansion = expansion
        self._variables = dict(variables or {})
        self._exported: dict[str, Word] = {}
        self._copies = [1]  # how many times the script's top, and each open loop's body, runs
        self.assignments: dict[str, int] = {}  # the line of each variable that was used
        self._lines: dict[str, int] = {}
        self._open_branches = 0
        self._undecided: set[str] = set()  # branches give them different values

    def commands(self, text: str, first_line: int) -> Iterator[Command]:
        words: list[Word] = []
        line, joint = first_line, ""
        text = text.replace("\u201c", '"').replace("\u201d", '"') + "\n"
        for token in _TOKEN.finditer(text):
            if token.lastgroup == "word":
                words += self._expand(token[0], line)
            elif token.lastgroup == "array":
                body = re.sub(r"#[^\n]*", "", token[0]).replace("=(", "=", 1)[:-1]
                words.append(Word(self.fill(" ".join(re.sub("[\"']", "", body).split())), line))
            # Pastes often lose the backslash before a line of flags.
            elif token.lastgroup == "end" and not (token[0] == "\n" and _flag_follows(text, token.end())):
                if command := self._finish(words, background=token[0] == "&", guarded=joint in ("&&", "||")):
                    yield command
                words, joint = [], token[0]
            line += token[0].count("\n")

    def _finish(self, words: list[Word], *, background: bool, guarded: bool) -> Command | None:
        self._open_branches += sum({"then": 1, "fi": -1, "elif": -1}.get(word.text, 0) for word in words[:1])
        words = list(itertools.dropwhile(lambda word: word.text in _OPENING, words))
        texts = [word.text for word in words]
        if texts[:1] == ["done"] and len(self._copies) > 1:
            self._copies.pop()
        if texts[:1] == ["for"] and texts[2:3] == ["in"]:
            self._begin_loop(texts[1], texts[3:])
            return None
        declared = bool(texts) and texts[0] in _DECLARING
        own: dict[str, Word] = {}
        for word in words[declared:]:
            found = _ASSIGNMENT.fullmatch(word.text.removeprefix("Environment="))
            if found is None or len(own) >= MOST_VARIABLES:
                break
            name, appends, value = found.groups()
            value = f"{self._variables.get(name, '')} {value}" if appends else value
            own[name] = Word(value[:_LONGEST_VALUE], word.line, None if appends else word.quoted)
        if declared + len(own) < len(words):
            return Command(words, self._exported | own, self._copies[-1] if background else 0)
        for name, word in own.items():
            if not guarded and self._open_branches <= 0:
                self._undecided.discard(name)
            elif self._variables.get(name, word.text) != word.text:
                self._undecided.add(name)
            self._variables[name] = f"${name}" if name in self._undecided else word.text
        self._lines |= {name: word.line for name, word in own.items()}
        self._exported |= own if declared and len(self._exported) < MOST_VARIABLES else {}
        return None

    def _begin_loop(self, name: str, items: list[str]) -> None:
        """The loop's variable takes its largest value: that is the top of a sweep."""
        numbers = [int(number) for number in re.findall(r"\d{1,9}", " ".join(items), re.ASCII)]
        is_range = any(".." in item or "seq" in item for item in items)
        times = max(numbers, default=1) if is_range else len(items)
        self._copies.append(min(_MOST_COPIES, self._copies[-1] * times))
        if numbers:
            self._variables[name] = str(max(numbers))

    def _expand(self, raw: str, line: int) -> list[Word]:
        text, splits = "", "[@]" in raw
        for quoted, literal, bare in (part.groups() for part in _PART.finditer(raw)):
            if quoted is not None:
                text += self.fill(re.sub(r'\\(["\n])', lambda escape: escape[1].strip(), quoted))
            else:
                text += literal if literal is not None else self.fill(bare)
                splits |= bare is not None and "$" in bare and not _ASSIGNMENT.match(raw) and "$(" not in bare
        parts = text.split() if splits else [text]
        # What is left for the shell to do, and only that, stays as it was written.
        is_as_written = len(parts) == 1 and ("$" not in raw or "$" in text)
        return [Word(part, line, raw if is_as_written else shlex.quote(part)) for part in parts]

    def fill(self, text: str) -> str:
        return _ARITHMETIC.sub(self._calculate, _VARIABLE.sub(self._value, text))[:_LONGEST_VALUE]

    def _value(self, variable: re.Match[str]) -> str:
        """One that is not known stays as it was written."""
        name = variable[1] or variable[4] or variable[5]
        if variable[2] == "=":
            self._variables.setdefault(name, variable[3])
        if name in self._lines:
            self.assignments[name] = self._lines[name]
        if name in self._variables and (self._variables[name] or not variable[2]):
            return self._variables[name] if self._expansion.take(len(self._variables[name])) else variable[0]
        return variable[3] if variable[2] else variable[0]

    def _calculate(self, expression: re.Match[str]) -> str:
        total = 0
        for term in expression[1].split("+"):
            product = 1
            for operator, name in re.findall(r"([*/]?)(\w+)", "".join(term.split())):
                value = self._variables.get(name, name)
                if not re.fullmatch(r"[1-9]\d{0,11}", value, re.ASCII):
                    return expression[0]
                product = product // int(value) if operator == "/" else product * int(value)
            total += product
        return str(total)


def _flag_follows(text: str, at: int) -> bool:
    return re.match(r"[ \t]*(?:\"?--[a-z]|-[a-z]{1,4} )", text[at : at + 200]) is not None
