"""Numbers as figures and their tables write them. It loads no matplotlib."""


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
