"""The flags that shape a load. Each name is a key of a scenario's load section."""

from typing import Any

from batchscope.cli.flags import option
from batchscope.records.choices import Arrivals, DriverKind, Search, WireProtocol

_BY_DEVICE = "128; 32 on a CPU engine"

LOAD_FLAGS: dict[str, tuple[Any, Any]] = {
    "url": (str, option("Your server. --model then names its model.", "the built-in engine")),
    "concurrency": (str, option("Clients at each level: a closed loop.", "1,50,100", "N,N,...")),
    "rate": (str, option("Requests a second at each level: an open loop.", None, "R,R,...")),
    "arrivals": (Arrivals, option("How an open loop's requests are spaced.", "poisson")),
    "burst_size": (float, option("With bursty arrivals, the mean requests in a burst.", "8")),
    "speedup": (str, option("Replay a trace this many times faster at each level.", "1", "X,X,...")),
    "slo": (str, option("Bounds for goodput, as in ttft=500ms,itl=50ms.", None)),
    "search": (Search, option("Find the knee, or the highest load that meets --slo.", None)),
    "requests": (int, option("Measured requests a level.", "3 a client, 2 on a CPU engine; 20 s of a rate")),
    "duration": (float, option("Start requests for this many seconds a level.", None)),
    "warmup": (int, option("Requests of 4 output tokens before each level; 0 for none.", "1 a client")),
    "stagger": (float, option("Seconds over which a level's clients start.", "5% of the level")),
    "isl": (str, option("Tokens in each prompt: 128, 64-256, lognormal:512,400...", _BY_DEVICE, "LENGTH")),
    "osl": (str, option("Tokens in each reply, likewise.", _BY_DEVICE, "LENGTH")),
    "prefix_tokens": (
        int,
        option("How much of each prompt is a shared prefix; with --turns, the system prompt.", "0"),
    ),
    "prefixes": (int, option("How many different prefixes there are.", "1")),
    "turns": (
        str,
        option("Hold conversations of so many turns, each adding --isl tokens: 8, 2-20...", None, "COUNT"),
    ),
    "think_time": (
        str,
        option(
            "Seconds from a reply to its client's next request: 2, 500ms, exponential:5...",
            "0, or the dataset's",
            "SECONDS",
        ),
    ),
    "session_header": (
        str,
        option("Send each conversation's id in this header, for sticky routing.", None, "NAME"),
    ),
    "dataset": (
        str,
        option("Prompts, chats (OpenAI, ShareGPT, AIPerf) or a trace (Azure, Mooncake, Weka).", None, "FILE"),
    ),
    "tokenizer": (str, option("A hub id, folder or file, to count what the server does not.", None)),
    "seed": (int, option("Chooses the lengths and arrivals.", "0")),
    "reuse_prompts": (bool, option("Send the same text as other sweeps do, so that a cache can hit.", "off")),
    "protocol": (WireProtocol, option("The wire format.", "detected")),
    "stream": (bool, option("Stream the replies.", "on")),
    "timeout": (float, option("Seconds until a request counts as failed.", "600")),
    "stall_timeout": (
        float,
        option("The same, while no client gets a token.", "60 if streaming; none for a CPU engine"),
    ),
    "api_key_env": (str, option("Send the key in this variable.", "none; OpenAI gets its own", "NAME")),
    "header": (
        list[str],
        option("Send this too; ${NAME} is read from the environment.", None, "'NAME: VALUE'"),
    ),
    "extra_body": (str, option("Fields to add to each request; null removes one.", None, "JSON")),
    "ca_file": (str, option("Trust this authority's certificate.", None, "FILE")),
    "metrics_url": (
        list[str],
        option("The server's metrics. Repeat it for each replica.", "/metrics at --url", "URL"),
    ),
    "server_log": (
        list[str],
        option("The server's log, to follow during the load. Repeat it for each replica.", None, "FILE"),
    ),
    "max_connections": (int, option("Hold no more connections; other requests wait.", None)),
    "driver": (DriverKind, option("What sends the load.", "asyncio")),
    "processes": (int, option("That send the load.", "as many as it takes; for locust, one a core")),
}
