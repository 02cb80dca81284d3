"""What the pictures share."""

from collections.abc import Iterable


def document(width: int, height: int, elements: Iterable[str]) -> str:
    """The background is opaque, so that the picture reads the same on a dark page."""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"',
        f'width="{width}" height="{height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *elements,
        "</svg>\n",
    ]
    return "\n".join(lines)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{words}</text>'
