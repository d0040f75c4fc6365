"""What GPUs did: nvidia-smi's CSV, its dmon, its report (-q) and its usual table, and DCGM's metrics."""

import math
import re
from collections.abc import Iterator, Sequence

from batchscope.analysis.formats.metrics.grafana import split_name
from batchscope.analysis.formats.metrics.time_series import TimeSeries, usual_gap
from batchscope.analysis.formats.skim import GAUGE_RUN, Skim
from batchscope.records.server_log import POWER_CAP, GpuSample

_LEAST_LINES_READ = 20_000
_SIGN = re.compile(
    rb"(?i)utilization\.gpu|clocks\.(?:current\.)?(?:sm|gr)|clocks_\w{1,12}_reasons"
    rb"|\bpclk\b|GPU-Util|Clocks \w{1,12} Reasons|DCGM_FI_DEV_"
)
# Each name that a source has for a field: in lower case, as words, and without its unit.
_FIELDS = {
    "gpu": "index|gpu|uuid|pci bus id",
    "busy": "utilization gpu|sm|dcgm fi dev gpu util",
    "clock_mhz": "clocks (current )?(sm|gr|graphics)|pclk|dcgm fi dev sm clock",
    "max_clock_mhz": "clocks max (sm|gr|graphics)",
    "reasons": r"clocks \w+ reasons active|dcgm fi dev clocks? \w+ reasons",
    "heat": r"(clocks \w+ reasons )?[sh]w thermal slowdown",
    "a hardware slowdown": r"(clocks \w+ reasons )?hw (power brake )?slowdown",
    POWER_CAP: r"(clocks \w+ reasons )?sw power cap",
}
_REASON_BITS = {"heat": 0x60, "a hardware slowdown": 0x88, POWER_CAP: 0x4}
_IN_REPORT = {
    ("Utilization", "gpu"): "busy",
    ("Clocks", "sm"): "clock_mhz",
    ("Max Clocks", "sm"): "max_clock_mhz",
}
DCGM_PREFIX = "DCGM_FI_DEV_"
DCGM_FIELDS = ("GPU_UTIL", "SM_CLOCK", "CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS")
MOST_GPU_SAMPLES = 50_000  # of series over time
_DCGM = re.compile(DCGM_PREFIX + r"\w{1,80}\{[^}]{0,4000}\}(?= (\S+))")
_TABLE_ROW = re.compile(r"\|.{1,60}\|\s+\d+MiB /\s+\d+MiB \|\s+(\d+)%")
_NUMBER = re.compile(r"(\d{1,5}(?:[.,]\d+)?) ?(?:%|mhz)?", re.ASCII)

_Row = dict[str, str]


class GpuReader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._rows: list[tuple[int, _Row]] = []
        self._has_signs: bool | None = None
        self._columns: list[str | None] = []
        self._separator: str | None = None
        self._section, self._skim = "", Skim(_LEAST_LINES_READ)
        self._open: dict[tuple[str, ...], _Row] = {}  # by GPU, where each field has a line of its own

    @property
    def samples(self) -> list[GpuSample]:
        return [sample for line, row in self._rows if (sample := _sample(f"{self._source}:{line}", row))]

    def add(self, block: bytes, numbers: Sequence[int], share_read: float) -> set[int]:
        """Gives the lines that it read. A file is of GPUs only if its first block is."""
        if self._has_signs is None:
            self._has_signs = bool(_SIGN.search(block, 0, 1 << 17))
        if not self._has_signs:
            return set()
        lines = zip(numbers, block.decode(errors="replace").split("\n"), strict=False)
        self._skim.expect(len(numbers), share_read)
        return {
            number
            for number, line in lines
            if not self._skim.skips(GAUGE_RUN) and line.strip() and self._read(number, line[:4000])
        }

    def _read(self, number: int, line: str) -> bool:
        if found := _DCGM.search(line):
            name, labels = split_name(found[0])
            return self._set(number, _identity(labels), _field_of(name), found[1])
        if found := _TABLE_ROW.search(line):
            self._rows.append((number, {"busy": found[1]}))
            return True
        separator = next((each for each in "\t;," if each in line), None)
        cells = [cell.strip(' "') for cell in line.lstrip("# ").split(separator)]
        if (
            _SIGN.search(line.encode())
            and (separator or "pclk" in line or len(cells) <= 2)
            and any(columns := list(map(_field_of, cells)))
        ):
            self._columns, self._separator = columns, separator
            return True
        if len(cells) == len(self._columns) and separator == self._separator and " : " not in line:
            self._rows.append((number, dict(_named(self._columns, cells))))
            return True
        key, is_field, value = (part.strip() for part in line.partition(" : "))
        self._section = self._section if is_field else key
        field = _IN_REPORT.get((self._section, key.lower()))
        return bool(is_field) and self._set(
            number, {}, field or (_field_of(key) if "Reasons" in self._section else None), value
        )

    def _set(self, number: int, identity: _Row, field: str | None, value: str) -> bool:
        """A field that comes again begins the next sample. Heat has two lines."""
        if field is None or (field in _REASON_BITS and value != "Active"):
            return field is not None
        gpu = tuple(identity.values())
        if gpu not in self._open or (field in self._open[gpu] and field not in _REASON_BITS):
            self._open[gpu] = dict(identity)
            self._rows.append((number, self._open[gpu]))
        self._open[gpu][field] = value.lower()
        return True


def samples_of_series(series: Sequence[TimeSeries]) -> list[GpuSample]:
    """DCGM's, as Prometheus keeps them."""
    by_gpu: dict[tuple[str, ...], dict[str, TimeSeries]] = {}
    for each in series:
        if field := _field_of(each.name):
            by_gpu.setdefault(tuple(_identity(each.labels).values()), {})[field] = each
    samples = []
    for fields in by_gpu.values():
        first = next(iter(fields.values()))
        times_s = first.times_s[:: len(first.times_s) * len(by_gpu) // MOST_GPU_SAMPLES + 1]
        columns = {
            name: each.at(times_s, usual_gap(each.times_s) or math.inf).tolist()
            for name, each in fields.items()
        }
        for index, time_s in enumerate(times_s.tolist()):
            row = _identity(first.labels) | {name: f"{values[index]:.0f}" for name, values in columns.items()}
            if sample := _sample(first.source, row):
                sample.time_s = time_s
                samples.append(sample)
    return samples


def _identity(labels: dict[str, str]) -> _Row:
    """Prometheus renames the pod that uses a GPU, where it labels the series with the exporter's own."""
    return {
        "gpu": labels.get("gpu", ""),
        "pod": labels.get("exported_pod") or labels.get("pod", ""),
        "uuid": labels.get("UUID", ""),
        "node": labels.get("Hostname") or labels.get("node", ""),
        "instance": labels.get("instance", ""),
    }


def _field_of(heading: str) -> str | None:
    name = re.sub(r"[_.\s]+", " ", heading.partition("[")[0]).strip().lower()
    return next((field for field, names in _FIELDS.items() if re.fullmatch(names, name)), None)


def _named(columns: list[str | None], cells: list[str]) -> Iterator[tuple[str, str]]:
    return (
        (name, cell.lower())
        for name, cell in zip(columns, cells, strict=True)
        if name and cell.lower() != "not active"
    )


def _sample(place: str, row: _Row) -> GpuSample | None:
    busy, clock_mhz, max_clock_mhz = (
        float(found[1].replace(",", ".")) if (found := _NUMBER.fullmatch(row.get(name, ""))) else None
        for name in ("busy", "clock_mhz", "max_clock_mhz")
    )
    bits = (
        int(found[0], 16 if "x" in found[0] else 10)
        if (found := re.fullmatch(r"0x[\da-f]{1,16}|\d{1,9}", row.get("reasons", ""), re.ASCII))
        else 0
    )
    reason = next(
        (name for name, mask in _REASON_BITS.items() if bits & mask or row.get(name) == "active"), None
    )
    if busy is None and not (clock_mhz or reason):
        return None
    return GpuSample(
        place=place,
        gpu=row.get("gpu", ""),
        busy_share=busy and busy / 100,
        clock_mhz=clock_mhz,
        max_clock_mhz=max_clock_mhz,
        slowed_by=reason,
        pod=row.get("pod") or None,
        uuid=row.get("uuid") or None,
        nodes=tuple(filter(None, [row.get("node"), row.get("instance", "").rpartition(":")[0]])),
    )
