"""A user's mistakes, which are refused before any load is sent."""

import pytest

from tests.support.processes import diagnose


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--concurrency", "1,fifty"], "Bad concurrency '1,fifty'"),
        (["--concurrency", "0"], "Bad value for --concurrency"),
        (["--kv-fraction", "90"], "Bad value for --kv-fraction"),
        (["--max-batch-size", "1" + "0" * 20], "Bad value for --max-batch-size"),
        (["--rate", "5", "--concurrency", "5"], "Give only one of --concurrency and --rate"),
        (["--search", "slo"], "--search slo needs --slo"),
        (["--isl", "long"], "Bad value for --isl"),
        (["--extra-body", "{"], "must be a JSON object"),
        (["--device", "sim", "--dataset", "missing"], "Cannot read missing"),
        (["--duration", "nan"], "Bad value for --duration"),
        (["--scenario", "missing.yaml"], "Cannot read missing.yaml"),
        (
            ["--url", "http://127.0.0.1", "--max-batch-size", "4"],
            "--max-batch-size would set up the built-in engine",
        ),
        (["--device", "sim", "--profile", "a99"], "one of: h100"),
        (["--device", "sim", "--max-kv-tokens", "192"], "128 max_tokens), and the whole KV pool holds 192"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_folder(tmp_path, flags, words):
    done = diagnose("sweep", *flags, "--out", "run", "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_an_existing_folder_is_never_overwritten(tmp_path):
    (tmp_path / "run.json").write_text("mine")
    done = diagnose("sweep", "--device", "sim", "--out", tmp_path)
    assert (done.returncode, "not empty" in done.stderr, (tmp_path / "run.json").read_text()) == (
        2,
        True,
        "mine",
    )


def test_a_full_disk_under_the_engines_log_exits_2():
    done = diagnose("serve", "--device", "sim", "--port", 0, "--iteration-log", "/dev/full")
    assert (done.returncode, "No space left on device" in done.stderr) == (2, True)
