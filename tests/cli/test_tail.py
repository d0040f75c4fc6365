"""No line of a growing file is missed or read twice, however it is rotated."""

import shutil

import pytest

from batchscope.workflows.tail import Tail


def numbered(first, last):
    return b"".join(b"line %d\n" % n for n in range(first, last))


def rest_of(tail):
    return b"".join(iter(tail.read, b"")).replace(b"\0", b"")


@pytest.mark.parametrize("regrown", [5, 100, 900])
@pytest.mark.parametrize("mode", ["ab", "wb"], ids=["appends", "leaves a hole"])
@pytest.mark.parametrize("copy", ["server.log.1", "server-20260101.log", None])
def test_copytruncate_between_two_readings(tmp_path, copy, mode, regrown):
    with (path := tmp_path / "server.log").open(mode, buffering=0) as server:
        server.write(numbered(100, 200))
        tail = Tail(path)
        read = rest_of(tail)
        (tmp_path / "server.log.2").write_bytes(numbered(0, 900))
        if copy:
            server.write(numbered(200, 210))
            shutil.copy(path, tmp_path / copy)
        path.write_bytes(b"")
        first = 210 if copy else 200
        server.write(numbered(first, first + regrown))
        assert read + rest_of(tail) + rest_of(tail) == numbered(100, first + regrown)
        tail.close()


def test_a_line_that_was_cut_is_not_joined_to_the_next(tmp_path):
    (path := tmp_path / "server.log").write_bytes(b"Running: 1")
    tail = Tail(path)
    read = rest_of(tail)
    path.write_bytes(b"28 is another line\n")
    assert read + rest_of(tail) == b"Running: 1\n28 is another line\n"
    tail.close()
