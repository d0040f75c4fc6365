"""The start of a file as text, for the readers that need its lines as they were written."""

from dataclasses import dataclass, field

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.documents.shell import Word
from batchscope.analysis.formats.options import Options
from batchscope.records.safe_yaml import ExpansionBudget
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import Origin, Precedence


@dataclass
class Document:
    collector: Collector
    lines: list[str]
    is_cut: bool = False  # the file goes on
    taken: set[int] = field(default_factory=set)  # the numbers of the lines that were read
    problems: list[str] = field(default_factory=list)  # why something that looked readable was not
    notes: list[str] = field(default_factory=list)
    expansion: ExpansionBudget = field(default_factory=ExpansionBudget)

    @property
    def text(self) -> str:
        """With the lines that were read left empty."""
        return "\n".join("" if number in self.taken else line for number, line in enumerate(self.lines, 1))

    def state(self, server: ServerKind, part: str, name: str, value: object, line: int) -> None:
        """`part` keeps one launch's settings apart from another's."""
        self.collector.state(server, part, {name: value}, self.collector.origin(line, Precedence.ASKED))
        self.taken.add(line)

    def state_options(self, server: ServerKind, part: str, options: Options, given: dict[str, Word]) -> bool:
        found = list(options.read({name: word.text for name, word in given.items()}))
        for name, setting, value in found:
            self.state(server, part, setting, value, given[name].line)
        for name, word in given.items():
            if "$" in word.text and server is not ServerKind.ANY:
                for setting in options.settings_of(name):
                    place = self.collector.origin(word.line).place
                    origin = Origin(
                        place, Precedence.ASKED, f"{name} is {word.text[:60]}, which is not defined, at"
                    )
                    self.collector.settings(server, part).state_unknown(setting, origin)
                    self.taken.add(word.line)
        return bool(found)
