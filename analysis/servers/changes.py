"""Complete a fix for the server that was seen, and apply it to that server's launch command."""

import re
import shlex
from collections.abc import Iterator

from msgspec import structs

from batchscope.analysis.formats.options import normal_name
from batchscope.analysis.servers.base import ServerDefinition
from batchscope.records.finding import Change
from batchscope.records.server_settings import CommandLine, Precedence, ServerSettings

_LARGEST_GRAPH = 512  # beyond it, a graph saves little and takes memory
_FLAG = re.compile(r"""["']?--?[A-Za-z]""")
_SWITCH = re.compile(r"(?:no|disable|enable|enforce)_")
_REDIRECTION = re.compile(r"\d?[<>]|&>")


def completed(change: Change, server: ServerDefinition, settings: ServerSettings) -> Change:
    """With what the server needs in order to start, and with CUDA graphs for the larger batch."""
    values = server.complete(change.set, settings)
    batch = int(values.get(server.max_batch_size.name or "") or 0) // server.max_batch_size.ranks
    size, knob = min(batch, _LARGEST_GRAPH), server.graph_size
    if knob and size > (own_graph_limit(server, settings) or size) and (graphs := knob.change(size)):
        values = graphs.set | values if graphs.where == change.where else values
    return structs.replace(change, set=values)


def own_graph_limit(server: ServerDefinition, settings: ServerSettings) -> int | None:
    """One that the user set. The server's own follows its batch limit."""
    if not (knob := server.graph_size):
        return None
    flags = set(map(_flag_of, _groups(settings.command.arguments))) if settings.command else set()
    is_asked = Precedence.ASKED in map(settings.precedence, ("max_graph_batch_size", "graph_sizes"))
    is_in_command = flags.intersection(server.options.spellings_of(normal_name(knob.name or "")))
    return settings.max_graph_batch_size if is_asked or is_in_command else None


def joined(first: Change | None, second: Change) -> Change:
    """The second alone, unless both are made in one place."""
    if first is None or first.where != second.where:
        return second
    removed = list(dict.fromkeys(first.remove + second.remove))
    return Change(set=first.set | second.set, remove=removed, where=first.where)


def corrected(command: CommandLine, change: Change, server: ServerDefinition) -> str | None:
    """None unless all of the change can be made in the command, and alters it."""
    options = server.build_options or server.options
    wrapper, groups = list(command.wrapper), list(_groups(command.arguments))
    for name in change.remove:
        spellings = options.spellings_of(normal_name(name))
        groups = [group for group in groups if _flag_of(group) not in spellings]
        if (prefix := server.environment_prefix) is not None:
            wrapper = _without_variables(wrapper, {(prefix + each).upper() for each in spellings})
    for name, value in change.set.items():
        spellings, values = options.spellings_of(normal_name(name)), [shlex.quote(value)] if value else []
        places = [at for at, group in enumerate(groups) if _flag_of(group) in spellings]
        if name.isupper():
            wrapper = _with_variable(wrapper, name, values[0])
        elif places or name.startswith("-"):
            # A file's key may have been given as a flag, which the server prefers.
            flag = name if name.startswith("-") else groups[places[0]][0].partition("=")[0]
            end = next((at for at, group in enumerate(groups) if _REDIRECTION.match(group[0])), len(groups))
            groups = [group for at, group in enumerate(groups) if at not in places]
            groups.insert(min([*places, end]), [flag, *values])
        else:
            return None
    words = [*wrapper, *(word for group in groups for word in group)]
    return " ".join(words) if words != [*command.wrapper, *command.arguments] else None


def _groups(arguments: tuple[str, ...]) -> Iterator[list[str]]:
    """The program, each flag with its values, and each redirection."""
    group: list[str] = []
    for word in arguments:
        if group and (_FLAG.match(word) or _REDIRECTION.match(word) or _is_whole(group, word)):
            yield group
            group = []
        group.append(word)
    yield group


def _is_whole(group: list[str], following: str) -> bool:
    """A flag takes nothing, a value or numbers. A word after that, such as the model, stands alone."""
    if (flag := _flag_of(group)) is None or following.isdecimal():
        return False
    is_switch = _SWITCH.match(flag) and following.lower() not in ("true", "false")
    return bool(is_switch) or len(group) > 1 or "=" in group[0]


def _flag_of(group: list[str]) -> str | None:
    word = group[0].strip("\"'")
    return normal_name(word.partition("=")[0]) if word.startswith("-") else None


def _name_of(word: str) -> str | None:
    name, has_value, _ = word.removeprefix("--env=").partition("=")
    return name if has_value else None


def _without_variables(wrapper: list[str], names: set[str]) -> list[str]:
    gone = {at for at, word in enumerate(wrapper) if _name_of(word) in names}
    gone |= {at - 1 for at in gone if at and wrapper[at - 1] in ("-e", "--env")}
    return [word for at, word in enumerate(wrapper) if at not in gone]


def _with_variable(wrapper: list[str], name: str, value: str) -> list[str]:
    words = _without_variables(wrapper, {name})
    if "run" in words and any(word.endswith(("docker", "podman")) for word in words):
        at = words.index("run") + 1
        return [*words[:at], "-e", f"{name}={value}", *words[at:]]
    at = next((at + 1 for at, word in enumerate(words) if word == "sudo"), 0)  # which drops the caller's
    return [*words[:at], f"{name}={value}", *words[at:]]
