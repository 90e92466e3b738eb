"""Bar charts, as SVG."""

from html import escape

_WIDTH, _LONGEST_BAR, _BAR, _PITCH, _GAP, _TOP = 590, 420, 16, 18, 10, 34
_COLOURS = {"stock": "#8c959f", "best": "#0969da", "ours": "#1f883d"}
_TEXT = "#768390"  # Readable on a light page and on a dark one.

Bar = tuple[str, float, str]
"""Its side, its length as a share of the longest that fits, and its label."""


def bar_chart(title: str, groups: dict[str, list[Bar]], left: int) -> str:
    """`left` is the room for the groups' names."""
    shapes, top = [f'<text x="0" y="16" font-weight="bold">{escape(title)}</text>'], _TOP
    for name, bars in groups.items():
        shapes.append(f'<text x="0" y="{top + len(bars) * _PITCH // 2 + 3}">{escape(name)}</text>')
        for side, share, label in bars:
            width = round(share * _LONGEST_BAR)
            shapes += [
                f'<rect x="{left}" y="{top}" width="{width}" height="{_BAR}" '
                f'fill="{_COLOURS[side]}"/>',
                f'<text x="{left + width + 6}" y="{top + 13}">{escape(label)}</text>',
            ]
            top += _PITCH
        top += _GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + _WIDTH}" '
            f'height="{top}" font-family="sans-serif" font-size="13" fill="{_TEXT}">',
            *shapes,
            "</svg>\n",
        ]
    )


def step_chart(title: str, stock: dict[str, float], ours: dict[str, float]) -> str:
    """A decode step's time, stock beside ours."""
    longest = max(max(stock[batch], ours[batch]) for batch in ours)
    groups = {
        f"Batch {batch}": [
            ("stock", stock[batch] / longest, f"stock {stock[batch]:.2f} ms"),
            ("ours", time / longest, f"ours {time:.2f} ms, {stock[batch] / time:.2f}x"),
        ]
        for batch, time in ours.items()
    }
    return bar_chart(title, groups, left=76)
