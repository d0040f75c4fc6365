"""Private: whatever was given, as windows of steady load on replicas."""

__all__: list[str] = []
