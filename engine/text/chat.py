"""A chat's messages and tools, as a template takes them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

Message = dict[str, Any]  # its content is text


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def as_text(self) -> list[Message]:
        """For a model that knows no tools: they and their calls are written into the messages, as JSON."""
        messages = [
            {
                "role": message["role"],
                "content": _joined(message["content"], message.get("tool_calls")),
            }
            for message in self.messages
        ]
        if self.tools:
            system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": _joined(system, self.tools)})
        return messages

    @property
    def characters(self) -> int:
        return sum(len(message["content"]) + 1 for message in self.as_text)


def _joined(text: str, more: object) -> str:
    return f"{text}\n{json.dumps(more, ensure_ascii=False)}" if more else text
