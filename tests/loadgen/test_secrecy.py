"""Keys and prompts stay out of what is stored or shown."""

import pytest

from batchscope.loadgen.address import Address
from batchscope.loadgen.secrecy import HIDDEN, without_secrets
from batchscope.records.settings import LoadSettings

BODY = {"sources": [{"any": "hush-in-a-list"}], "colour": "hush-for-the-hub", "pin": 90817263}
PLAIN = {"top_k": 5, "top_p": 0.95, "ignore_eos": None, "echo": False}


def test_of_a_body_only_switches_and_small_numbers_are_stored():
    stored = without_secrets(LoadSettings(extra_body=BODY | PLAIN)).extra_body
    assert stored == dict.fromkeys(BODY, HIDDEN) | PLAIN


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("bad hush-in-a-list, or hush-for-the-hub, or 90817263", f"bad {HIDDEN}, or {HIDDEN}, or {HIDDEN}"),
        ("session hush-cookie has expired", f"session {HIDDEN} has expired"),
        ("Basic aHVzaC1odXNo is wrong", f"Basic {HIDDEN} is wrong"),
        ("cut short at hush-for-t", f"cut short at {HIDDEN}"),
        ("bad input 'Dear Doctor Who...is my left knee'", f"bad input '{HIDDEN}'"),
        ("bad input \\u819d\\u304c\\u75db\\u3044", f"bad input \\{HIDDEN}"),
        ("top_k is 5, and the limit is 4096 tokens", "top_k is 5, and the limit is 4096 tokens"),
    ],
)
def test_what_a_server_repeats_is_hidden(said, shown):
    headers = ("Cookie: lang=en; id=hush-cookie", "Authorization: Basic aHVzaC1odXNo")
    address = Address.of("http://127.0.0.1:1", LoadSettings(header=headers, extra_body=BODY | PLAIN))
    assert address.redact(said, "Dear Doctor Who, \u819d\u304c\u75db\u3044, it is my left knee") == shown
