"""Numbers as figures and their tables write them. It loads no matplotlib."""


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def rounded_to_total(parts: dict[str, float], total: float, digits: int) -> dict[str, float]:
    """The largest takes up what rounding leaves."""
    rounded = {name: round(max(0.0, part), digits) for name, part in parts.items()}
    if rounded:
        largest = max(rounded, key=rounded.__getitem__)
        rounded[largest] = round(rounded[largest] + total - sum(rounded.values()), digits)
    return rounded
