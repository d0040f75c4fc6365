"""Our part of Locust's web UI."""
