"""Install pinned versions of other people's servers, and the models that they load, once.

The versions are pinned because the stand-ins use internal interfaces. TGI is left out, as it is on neither
PyPI nor conda-forge. So is TensorRT-LLM, whose wheels are on NVIDIA's own index and need a GPU.
"""

import fcntl
import hashlib
import inspect
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

from batchscope.engine.models.checkpoint import SMALL_MODEL

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".servers"
STANDINS = HERE / "standins"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1", "triton": "2.51.0", "llamacpp": "9222", "ollama": "0.24.0"}
VERSIONS |= {"router": "0.3.2", "prometheus": "2.34.0"}
_TOKENIZER = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
# SGLang builds the model although the stand-in never runs it.
_TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
_TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_TIMEOUT_S = 1200


class Unavailable(Exception):
    """It cannot be installed on this machine."""


def installed(name: str) -> Path:
    """Its folder. It is built again when its recipe, pins or stand-in change."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable("the pinned builds are for Linux on x86-64")
    recipe, folder = _RECIPES[name], CACHE / name
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp, digest = folder / "recipe.sha256", _digest(name, recipe)
        if not stamp.exists() or stamp.read_text() != digest:
            shutil.rmtree(folder, ignore_errors=True)
            recipe(folder)
            stamp.write_text(digest)
    return folder


def _digest(name: str, recipe: Callable[[Path], None]) -> str:
    files = [
        *HERE.glob(f"pins/{name}.txt"),
        *STANDINS.glob(f"{name}_standin.py"),
        *STANDINS.glob(f"{name}/*.*"),
    ]
    parts = [inspect.getsource(recipe), PYTHON, str(CACHE), VERSIONS.get(name, "")]
    return hashlib.sha256("".join(parts + [path.read_text() for path in sorted(files)]).encode()).hexdigest()


def _run(*words: str | Path) -> None:
    done = subprocess.run(words, capture_output=True, text=True, timeout=_TIMEOUT_S)
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())[-400:]
        raise Unavailable(f"`{' '.join(map(str, words))}` failed: {said}")


def _pip_install(folder: Path, *what: str | Path) -> None:
    _run(sys.executable, "-m", "uv", "pip", "install", "--python", folder, "--no-deps", *what)


def _environment(folder: Path) -> Path:
    """Gives its site-packages. The pins leave out the CUDA libraries, which no stand-in calls."""
    _run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, folder)
    _pip_install(folder, "--requirements", HERE / "pins" / f"{folder.name}.txt")
    return folder / "lib" / f"python{PYTHON}" / "site-packages"


def _share_torch(site: Path) -> None:
    """The servers ask for a CUDA build of several GB, and run with ours."""
    torch = distribution("torch")
    for name in ("torch", "torchgen", "functorch", f"torch-{torch.version}.dist-info", "nvidia"):
        if (source := Path(str(torch.locate_file(name)))).is_dir():
            copy = os.link if source.stat().st_dev == site.stat().st_dev else shutil.copy2
            shutil.copytree(source, site / name, copy_function=copy, dirs_exist_ok=True)


def _conda(folder: Path, package: str) -> None:
    program = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if program is None:
        raise Unavailable(f"{package} comes from conda-forge, and micromamba, mamba and conda are missing")
    _run(program, "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", package)


def _download(*names: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(SMALL_MODEL, name)).parent for name in names][-1]
    except OSError as error:
        raise Unavailable(f"{SMALL_MODEL} cannot be downloaded: {error}") from error


def _vllm(folder: Path) -> None:
    _share_torch(_environment(folder))
    with tempfile.TemporaryDirectory() as scratch:  # a build writes beside its source
        _pip_install(folder, shutil.copytree(STANDINS / "vllm", Path(scratch, "plugin")))


def _sglang(folder: Path) -> None:
    _share_torch(_environment(folder))
    standin = (STANDINS / "sglang_standin.py").read_text()
    (folder / "bin" / "sglang").write_text(f"#!/usr/bin/env python3\n{standin}")


def _triton(folder: Path) -> None:
    """Its Python backend needs NumPy 1: with NumPy 2, strings arrive corrupted."""
    server = _environment(folder) / "pytriton" / "tritonserver"
    shutil.copy(
        server / "python_backend_stubs" / PYTHON / "triton_python_backend_stub", server / "backends/python"
    )
    (folder / "bin" / "tritonserver").symlink_to(server / "bin" / "tritonserver")
    (folder / "backends").symlink_to(server / "backends")


def _llamacpp(folder: Path) -> None:
    _conda(folder, f"llama.cpp={VERSIONS['llamacpp']}=cpu*")


def _ollama(folder: Path) -> None:
    _conda(folder, f"ollama={VERSIONS['ollama']}=cpu*")


def _router(folder: Path) -> None:
    """SGLang's."""
    _environment(folder)


def _prometheus(folder: Path) -> None:
    _conda(folder, f"prometheus={VERSIONS['prometheus']}")


def _promtool(folder: Path) -> None:
    """conda-forge's Prometheus lacks it. Debian's is only unpacked, as installing it would start a server."""
    (folder / "bin").mkdir(parents=True)
    if not (program := shutil.which("promtool")):
        if not shutil.which("apt-get"):
            raise Unavailable("promtool is not on the path, and apt-get is missing")
        _run("sh", "-c", 'cd "$0" && apt-get download prometheus && dpkg -x prometheus*.deb .', folder)
        program = str(folder / "usr" / "bin" / "promtool")
    (folder / "bin" / "promtool").symlink_to(program)


def _configs(folder: Path) -> None:
    """Models with no weights, for the stand-ins."""
    source = _download(*_TOKENIZER)
    for model in ("smol", "tiny"):
        (folder / model).mkdir(parents=True)
        for name in _TOKENIZER:
            shutil.copy(source / name, folder / model)
    config = json.loads((source / "config.json").read_text())
    (folder / "tiny" / "config.json").write_text(json.dumps(config | _TINY))


def _gguf(folder: Path) -> None:
    _environment(folder)
    source = _download(*_TOKENIZER, "model.safetensors")
    _run(folder / "bin" / "python", STANDINS / "to_gguf.py", source, folder / "smol.gguf")


_RECIPES = {
    recipe.__name__.lstrip("_"): recipe
    for recipe in (
        _vllm,
        _sglang,
        _triton,
        _llamacpp,
        _ollama,
        _router,
        _prometheus,
        _promtool,
        _configs,
        _gguf,
    )
}
