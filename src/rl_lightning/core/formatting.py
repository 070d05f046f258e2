"""Numbers as messages and tables show them."""


def format_return(value: float) -> str:
    """A return or another score, with at least three significant digits."""
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:#.3g}"
