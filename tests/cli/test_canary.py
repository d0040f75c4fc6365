"""A marked secret goes in by every way, and comes out by none."""

import base64
import html
import json
import os
import shlex
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from aiohttp import web
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.errors import InputError
from batchscope.loadgen.address import Address
from batchscope.records.settings import LoadSettings
from batchscope.workflows.scenario import refuse_literal_headers, settle
from tests.support.lines import vllm, vllm_metrics
from tests.support.processes import diagnose
from tests.support.servers import Completions, answering, serving

MARK = "c4nary"
LOAD = ["--concurrency", "2", "--requests", "24", "--warmup", "0", "--osl", "2"]
ESCAPES = (str, json.dumps, lambda x: json.dumps(json.dumps(x)), ascii, quote, html.escape, lambda x: x[9:-4])


def secret(way):
    """The mark stands among characters that every kind of escaping changes."""
    return f'sk/{way}"<{MARK}>\\\u00e9+{MARK}-0123456789'


class Echoing(Completions):
    """Every other request is refused with one of the things that it carried, in one of the spellings."""

    async def complete(self, request):
        body = await request.json()
        if len(self.bodies) % 2 == 0:
            return await super().complete(request)
        self.bodies.append(body)
        carried = [*(x for x in request.headers.values() if MARK in x), body["prompt"], body["jwt"]]
        said = " ".join(map(ESCAPES[len(self.bodies) // 2 % len(ESCAPES)], [*carried, body["auth"]["v"][0]]))
        return web.Response(status=400, text=f"invalid: {said[len(self.bodies) * 7 :]}")


def leaks(folder, printed, inputs=()):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in inputs]
    texts = {str(path): path.read_bytes().decode("latin-1") for path in files} | {"the terminal": printed}
    shifted = (base64.b64encode(b"x" * n + 3 * MARK.encode()).decode()[4:10] for n in range(3))
    return [name for form in (MARK, *shifted) for name, text in texts.items() if form in text]


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exception is None or hasattr(result.exception, "exit_status"), result.exception
    return f"{result.output}{result.exception or ''}"


@pytest.mark.parametrize("driver", ["asyncio", "locust"])
def test_a_sweep_and_all_that_is_made_from_it(tmp_path, monkeypatch, driver):
    monkeypatch.chdir(tmp_path)
    Path("tmp").mkdir()
    Path("prompts.jsonl").write_text(json.dumps({"prompt": f"My account is {secret('prompt')}\nHelp"}) + "\n")
    Path("s.yaml").write_text(json.dumps({"load": {"header": [f"X-File: {secret('file')}"]}}))
    variables = os.environ | {
        "KEY": secret("key"),
        "TEAM": secret("variable"),
        "TMPDIR": str(tmp_path / "tmp"),
    }
    body = {"jwt": secret("body"), "auth": {"v": [secret("nested")]}, "top_k": 5}
    flags = [
        "--api-key-env",
        "KEY",
        "--header",
        f"Cookie: a={secret('header')}",
        "--header",
        "X-Team: ${TEAM}",
    ]
    flags += ["--extra-body", json.dumps(body), "--dataset", "prompts.jsonl", "--scenario", "s.yaml"]
    server = Echoing(token_s=0)
    with serving(*server.routes) as url:
        flags += ["--url", url, "--driver", driver, "--processes", 1][: 6 if driver == "locust" else 4]
        done = diagnose("sweep", *LOAD, *flags, "--out", "run", env=variables, plots=True)
    assert (done.returncode, "HTTP 400" in done.stderr) == (0, True), done.stderr
    assert server.headers[0]["Authorization"] == f"Bearer {secret('key')}"
    assert secret("prompt") in server.bodies[0]["prompt"] and server.bodies[0]["jwt"] == secret("body")
    printed = done.stdout + done.stderr + invoke("analyze", "run", "--json") + invoke("compare", "run", "run")
    printed += invoke("report", "run", "--out", "r.md") + invoke("report", "run", "--table", "requests")
    assert "(hidden)" in Path("report.csv").read_text()
    assert leaks(tmp_path, printed, inputs=("prompts.jsonl", "s.yaml")) == []


def test_a_url_with_credentials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(web.get("/metrics", answering(body=vllm_metrics(14, 50, 0.99)))) as url:
        host = url.removeprefix("http://")
        good = [f"http://u:{MARK}@{host}/metrics", f"HTTP://{host}/metrics?token={MARK}/{MARK}#{MARK}"]
        good.append(f"{url}/metrics?mail=a@b.c&token={MARK}")
        bad = [
            f"u:{MARK}?{MARK}@{host}",
            f"{host}/m?to=http://a@b&t={MARK}",
            f"u:{MARK}@{host}/metrics",
            f"{host}/metrics?t={MARK}",
            f"grpc://u:{MARK}@{host}",
        ]
        bad += [f"{url}/missing?t={MARK}", f"http://u:{MARK}/x@{host}"]
        printed = invoke("report", *good) + invoke("compare", good[0], good[0], good[1], "--out", "c.md")
        for name in good + bad:
            printed += invoke("analyze", name, "--json") + invoke("report", name, "--out", "-")
            printed += invoke("compare", name, name) + invoke("sweep", "--resume", name)
    assert "kv_pool_exhausted" in Path("report.html").read_text() and Path("c.md").exists()
    assert leaks(tmp_path, printed) == []


def test_a_launch_command_and_its_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INHERITED", secret("environment"))
    Path("server.py").write_text(
        "import json, os, sys\n"
        "told = [*sys.argv[1:], os.environ['INHERITED'], os.environ['SET']]\n"
        f"told += [open('cfg.yaml').read(), '{MARK}-in-the-script']\n"
        f"print({vllm(14, 50, 99)!r})\n"
        "print(json.dumps(told), *told, sep='\\n')\n"
        "sys.exit(f'cannot start with {told}')\n"
    )
    Path("cfg.yaml").write_text(f"api-key: {MARK}-in-a-config\n")
    words = ["env", f"SET={secret('env')}", sys.executable, "server.py", "{port}", "--n={max_num_tokens}"]
    words += ["--config", "cfg.yaml", "--mode", "throughput"]
    words += ["--licence", secret("flag"), f"--k={MARK}1==", json.dumps({"a": secret("json")}), MARK + "2"]
    printed = invoke("tune", "--launch", shlex.join(words), "--max-num-tokens", 131072, "--out", "tune")
    assert "cannot start with" in printed and "--n=131072" in Path("tune/trial-131072/server.log").read_text()
    assert leaks(tmp_path, printed + invoke("report", "tune", "--out", "-"), ("server.py", "cfg.yaml")) == []
    assert "kv_pool_exhausted" in invoke("analyze", "tune/trial-131072/server.log")


@pytest.mark.parametrize(
    ("url", "named", "sent"),
    [
        ("http://127.0.0.1:8000", None, None),
        ("https://api.openai.com.example", None, None),
        ("http://api.openai.com", None, None),
        ("https://api.openai.com/v1", None, "Bearer openai"),
        ("https://api.openai.com/v1", "", None),
        ("http://127.0.0.1:8000", "BATCHSCOPE_API_KEY", "Bearer ours"),
    ],
)
def test_a_key_goes_only_where_it_was_meant_to(monkeypatch, url, named, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("BATCHSCOPE_API_KEY", "ours")
    assert Address.of(url, LoadSettings(url=url, api_key_env=named)).headers.get("Authorization") == sent


def test_analyze_sends_a_key_only_when_asked(monkeypatch):
    monkeypatch.setenv("BATCHSCOPE_API_KEY", "sk-right")

    async def metrics(request):
        is_known = request.headers.get("Authorization") == "Bearer sk-right"
        return web.Response(status=200 if is_known else 401, text=vllm_metrics(14, 50, 0.99))

    with serving(web.get("/metrics", metrics)) as url:
        assert "answered 401. Put its key in a variable" in invoke("analyze", url)
        assert "kv_pool_exhausted" in invoke("analyze", url, "--api-key-env", "BATCHSCOPE_API_KEY")


@pytest.mark.parametrize(
    ("load", "name"),
    [
        ({"url": "https://far.example", "header": ["X-Team: ${HF_TOKEN}"]}, "HF_TOKEN"),
        ({"url": "grpc://localhost.example:1", "api_key_env": "HF_TOKEN"}, "HF_TOKEN"),
        ({"url": "https://api.openai.com"}, "OPENAI_API_KEY"),
    ],
)
def test_a_scenario_alone_sends_no_variable_to_another_machine(tmp_path, monkeypatch, load, name):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    (path := tmp_path / "s.yaml").write_text(json.dumps({"load": load}))
    with pytest.raises(InputError, match=f"would send the environment's {name} to .* with --url"):
        settle(path, {}, {})
    assert settle(path, {"url": load["url"]}, {}).load.url == load["url"]
    path.write_text(json.dumps({"load": load | {"url": "http://127.0.0.1:1"}}))
    assert settle(path, {}, {}).load.url == "http://127.0.0.1:1"


def test_only_a_variables_name_crosses_the_network_to_locusts_workers():
    literal, named = (LoadSettings(header=(f"X-Key: {value}",)) for value in (MARK, "${KEY}"))
    refuse_literal_headers(literal, "127.0.0.1")
    refuse_literal_headers(named, "*")
    with pytest.raises(InputError, match="unencrypted"):
        refuse_literal_headers(literal, "*")


def test_a_scenario_alone_runs_no_code(tmp_path):
    (path := tmp_path / "s.yaml").write_text("engine: {model: someone/model, trust_remote_code: true}")
    with pytest.raises(InputError, match="add --trust-remote-code"):
        settle(path, {}, {})
    assert settle(path, {}, {"trust_remote_code": True}).engine.trust_remote_code
