"""Locust as `diagnose sweep` runs it: deaf to locust.conf and pyproject.toml, which are for other tests."""

from locust.argument_parser import LocustConfigParser
from locust.main import main

if __name__ == "__main__":
    LocustConfigParser.parse = lambda *_: {}  # type: ignore[method-assign]
    main()  # type: ignore[no-untyped-call]
