"""Keys stay out of what is stored or shown."""

import pytest

from batchscope.loadgen.address import Address
from batchscope.loadgen.secrecy import HIDDEN, without_secrets
from batchscope.records.settings import LoadSettings

BODY = {
    "sources": [{"api_key": "hush-in-a-list"}],
    "hf_token": "hush-for-the-hub",
    "credentials": {"user": "hush-nested"},
    "eos_token": "</end>",
    "min_tokens": 5,
}


def test_a_bodys_secrets_are_hidden_at_any_depth_and_its_other_fields_kept():
    assert without_secrets(LoadSettings(extra_body=BODY)).extra_body == {
        "sources": [{"api_key": HIDDEN}],
        "hf_token": HIDDEN,
        "credentials": HIDDEN,
        "eos_token": "</end>",
        "min_tokens": 5,
    }


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("bad hush-in-a-list, hush-for-the-hub, hush-nested", f"bad {HIDDEN}, {HIDDEN}, {HIDDEN}"),
        ("session hush-cookie has expired", f"session {HIDDEN} has expired"),
        ("Basic aHVzaC1odXNo== is wrong", f"Basic {HIDDEN} is wrong"),
        ("cut short at hush-for-t", f"cut short at {HIDDEN}"),
        ("</end> is no token", "</end> is no token"),
    ],
)
def test_what_a_server_repeats_is_hidden(said, shown):
    headers = ("Cookie: session=hush-cookie; lang=en", "Authorization: Basic aHVzaC1odXNo==")
    address = Address.of("http://127.0.0.1:1", LoadSettings(header=headers, extra_body=BODY))
    assert address.redact(said) == shown
