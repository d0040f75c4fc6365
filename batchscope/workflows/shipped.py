"""The Locust file, scenarios, notebooks, alert rules and dashboard that are installed with the package."""

from pathlib import Path

from batchscope.errors import InputError
from batchscope.records import stored
from batchscope.records.validation import suggest_name
from batchscope.terminal import notify

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent
_PATTERNS = ("scenarios/*.py", "scenarios/**/*.yaml", "notebooks/*.ipynb", "monitoring/*.*")


def find_scenario(path: Path) -> Path:
    """The user's file, or else the shipped one that is named so: kv-cap, or scenarios/kv-cap.yaml."""
    name = path.as_posix()
    if path.exists() or path.is_absolute() or (path.suffix and not name.startswith("scenarios/")):
        return path
    folder = _ROOT / "scenarios"
    known = {file.relative_to(folder).with_suffix("").as_posix(): file for file in folder.rglob("*.yaml")}
    name = name.removeprefix("scenarios/").removesuffix(".yaml")
    if name not in known:
        hint = suggest_name(name, sorted(known)).replace("keys here", "shipped ones")
        raise InputError(f"{path} is neither a file nor a shipped scenario. {hint}")
    notify(f"Using the shipped scenario {name}.")
    return known[name]


def copy_to(folder: Path, *, replace: bool) -> tuple[list[Path], list[Path]]:
    """The files that are now as shipped, and those that differ and were kept."""
    written, kept = [], []
    for source in sorted(file for pattern in _PATTERNS for file in _ROOT.glob(pattern)):
        target, data = folder / source.relative_to(_ROOT), source.read_bytes()
        if target.exists() and not replace and target.read_bytes() != data:
            kept.append(target)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        stored.write_whole(target, data)
        written.append(target)
    return written, kept
