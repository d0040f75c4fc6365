"""Another load tool's results, in our terms."""

from msgspec import Struct

from batchscope.records.load import Level


class ImportedRun(Struct, frozen=True, kw_only=True):
    """One curve: runs that differ in their load alone, from one result file or several."""

    source: str
    tool: str
    model: str | None
    levels: list[Level]
    # The load's and the server's, under our names. Never prompts, keys, headers, URLs or commands.
    settings: dict[str, str | int | float | bool]
