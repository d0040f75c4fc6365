"""`uv pip install`, from where pip would install: uv is quicker, but reads none of pip's settings."""

import ast
import os
import subprocess
import sys

# Addresses may hold passwords, so they stay off the command line.
_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "HTTPS_PROXY",
    "timeout": "UV_HTTP_TIMEOUT",
    "default-timeout": "UV_HTTP_TIMEOUT",
}
_SECTIONS = ("global", "install", ":env:")  # the last wins


def pip_settings() -> dict[str, str]:
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = [line.partition("=")[::2] for line in listed.splitlines()]
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in _SECTIONS
        for key, value in pairs
        if key.startswith(f"{section}.")
    }


def uv_install(*arguments: str) -> int:
    """Gives the exit status."""
    settings = pip_settings()
    variables = {name: settings[key] for key, name in _VARIABLES.items() if settings.get(key)}
    for name, separator in (("UV_FIND_LINKS", ","), ("UV_EXTRA_INDEX_URL", " "), ("UV_INSECURE_HOST", " ")):
        if name in variables:
            variables[name] = separator.join(variables[name].split())
    flags = ["--quiet", "--no-config", "--index-strategy=unsafe-best-match"]  # pip's strategy
    flags += [f"--constraint={name}" for name in settings.get("constraint", "").split()]
    flags += ["--no-index"] * (settings.get("no-index", "").lower() in ("1", "true", "yes", "on"))
    command = [sys.executable, "-m", "uv", "pip", "install", *flags, *arguments]
    return subprocess.call(command, env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(uv_install(*sys.argv[1:]))
