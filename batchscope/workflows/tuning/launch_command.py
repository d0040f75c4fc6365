"""A user's command for starting their server, with places for a trial's values."""

import difflib
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from batchscope.errors import InputError
from batchscope.records.tune import KNOBS, Grid

PORT = "port"
NAME = re.compile(r"[A-Za-z][\w-]*")
_PLACE = re.compile(rf"(?<!\$)\{{({NAME.pattern})\}}")  # JSON's braces hold quotes, so they never match
_READ_SUFFIXES = ("", ".sh", ".bash", ".py", ".yaml", ".yml", ".json", ".toml", ".pbtxt", ".env", ".gguf")
_SHELL_SYNTAX = re.compile(r"&&?|\|\|?|;|\d?>>?.*|<|&>.*")


@dataclass(frozen=True)
class LaunchCommand:
    words: list[str]

    @classmethod
    def parse(cls, text: str, grid: Grid, *, has_url: bool) -> Self:
        try:
            command = cls(shlex.split(text.replace("\\\n", " ")))
        except ValueError as error:
            raise InputError(f"--launch cannot be split into arguments: {error}.") from error
        if not command.words:
            raise InputError("--launch is empty. Give the command that starts your server.")
        program, places = command.words[0], command.places
        if syntax := next(filter(_SHELL_SYNTAX.fullmatch, command.words), None):
            raise InputError(
                f"--launch runs no shell, so {syntax[:2]!r} would be an argument. Put it in a script."
            )
        if re.match(r"\w+=", program):
            raise InputError("--launch runs no shell. To set a variable, begin the command with `env`.")
        if shutil.which(program) is None:
            raise InputError(f"--launch names the program {program!r}, which is not found or not executable.")
        unused = [name for name in grid if name not in places]
        for name in sorted(places - {*grid, PORT}):
            nearest = (
                difflib.get_close_matches(name, [*unused, *{PORT} - places], n=1) if name not in KNOBS else []
            )
            hint = f" Did you mean {{{nearest[0]}}}?" if nearest else ""
            raise InputError(f"--launch has {{{name}}}. Give its values with {_option_of(name)}.{hint}")
        for name in unused:
            raise InputError(
                f"--launch has no {{{name}}}, so the values of {_option_of(name)} would change nothing."
            )
        if has_url == (PORT in places):
            raise InputError("Give either --url, where the launched server listens, or {port} in --launch.")
        return command

    @property
    def places(self) -> set[str]:
        return {name for word in self.words for name in _PLACE.findall(word)}

    @property
    def own_words(self) -> list[str]:
        """Without the places."""
        return [_PLACE.sub(" ", word) for word in self.words]

    @property
    def files(self) -> list[Path]:
        """The scripts and settings that it names. Other files may be ones that the server writes."""
        names = [shutil.which(self.words[0]) or "", *(word.rpartition("=")[2] for word in self.words[1:])]
        paths = (Path(name) for name in names if os.path.isfile(name))  # noqa: PTH113 - Path's raises on a long name
        return [path for path in paths if path.suffix in _READ_SUFFIXES or os.access(path, os.X_OK)]

    def filled(self, values: dict[str, object]) -> list[str]:
        """A word that an empty value leaves empty is dropped, so that a switch can be tried."""
        words = [_PLACE.sub(lambda found: str(values[found[1]]), word) for word in self.words]
        return [word for word, typed in zip(words, self.words, strict=True) if word or not typed]


def _option_of(name: str) -> str:
    return f"--{name.replace('_', '-')}" if name in KNOBS else f"--values {name}=..."
