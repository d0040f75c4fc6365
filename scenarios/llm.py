"""Load an LLM server from Locust, and diagnose it. docs/sweep.md has the options.

locust -f scenarios/llm.py                                       # the web UI, on the built-in engine
locust -f scenarios/llm.py -H http://127.0.0.1:8000 --headless -u 50 -r 50 -t 1m
locust -f scenarios/llm.py -H http://127.0.0.1:8000 --headless --concurrency 1,50,100 --processes 4
"""

from batchscope.cli.locustfile import LlmUser

__all__ = ["LlmUser"]
