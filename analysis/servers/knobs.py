"""Advice on one setting."""

from dataclasses import dataclass, field

from batchscope.records.finding import Change

Values = dict[str, str | None]
VALUE = "{value}"


@dataclass(frozen=True)
class Knob:
    """One piece of advice, in words and as data. In both, {value} stands for the advised value."""

    name: str | None  # None for a server that is not known
    advice: str
    sets: Values = field(default_factory=dict)
    removes: tuple[str, ...] = ()
    where: str | None = None
    ranks: int = 1  # that divide its value among them

    @property
    def takes_value(self) -> bool:
        return VALUE in self.sets.values()

    def advise(self, value: object = None) -> str:
        return self.advice.format(value=value)

    def change(self, value: float | None = None) -> Change | None:
        """None for want of a value, or where the advice is words alone."""
        if (value is None and self.takes_value) or not (self.sets or self.removes):
            return None
        values = {name: str(value) if each == VALUE else each for name, each in self.sets.items()}
        return Change(set=values, remove=list(self.removes), where=self.where)


def raised(name: str, after: str = "", where: str | None = None) -> Knob:
    return Knob(name, f"raise {name} to {VALUE}{after}", {name: VALUE}, where=where)


def lowered(name: str, after: str = "", before: str = "") -> Knob:
    return Knob(name, f"{before}lower {name} to {VALUE}{after}", {name: VALUE})


def removed(name: str, after: str = "", where: str | None = None) -> Knob:
    return Knob(
        name, f"remove {name}{f' from {where}' if where else ''}{after}", removes=(name,), where=where
    )


def chosen(name: str, value: str, where: str, after: str = "") -> Knob:
    return Knob(name, f"set {name} to {value} in {where}{after}", {name: value}, where=where)


def raised_fraction(name: str, after: str = "", where: str | None = None) -> Knob:
    return Knob(name, f"raise {name}{f' in {where}' if where else ''}{after}", {name: VALUE}, where=where)
