"""A figure that follows its reader's dark theme."""

# By the colour that it replaces. Okabe and Ito's others are light enough as they are.
_DARK = {
    "#ffffff": "#16181c",  # as the page
    "#000000": "#e4e4e4",
    "#e6e6e6": "#33363c",
    "#767676": "#a0a0a0",
    "#0072b2": "#3399e0",
}
_RULES = "".join(
    f'[style*="{part}: {light}"]{{{part}:{dark}!important}}'
    for light, dark in _DARK.items()
    for part in ("fill", "stroke")
)
# matplotlib gives what is black no fill of its own.
_STYLE = f"<style>@media (prefers-color-scheme:dark){{svg{{fill:{_DARK['#000000']}}}{_RULES}}}</style>"


def themed(svg: bytes) -> bytes:
    """A browser that does not tell images its theme shows the light one, on its own white ground."""
    return svg.replace(b"<defs>", b"<defs>" + _STYLE.encode(), 1)
