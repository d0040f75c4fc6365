"""Private: Prometheus metrics, as scrapes, as a server's replies, and as Grafana saves them."""

__all__: list[str] = []
