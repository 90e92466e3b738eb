"""The README's chart: a decode step's time, stock beside ours, as SVG."""

_WIDTH, _LEFT, _LONGEST_BAR, _BAR, _ROW, _TOP = 640, 76, 420, 16, 46, 34
_COLOURS = {"stock": "#8c959f", "ours": "#1f883d"}
_TEXT = "#768390"  # Readable on a light page and on a dark one.


def step_chart(title: str, stock: dict[str, float], ours: dict[str, float]) -> str:
    scale = _LONGEST_BAR / max(max(stock[batch], ours[batch]) for batch in ours)
    shapes = [f'<text x="0" y="16" font-weight="bold">{title}</text>']
    for row, batch in enumerate(ours):
        top = _TOP + row * _ROW
        shapes.append(f'<text x="0" y="{top + _BAR + 5}">Batch {batch}</text>')
        ratio = f", {stock[batch] / ours[batch]:.2f}x"
        for side, time, y, note in (
            ("stock", stock[batch], top, ""),
            ("ours", ours[batch], top + _BAR + 2, ratio),
        ):
            width = round(time * scale)
            shapes += [
                f'<rect x="{_LEFT}" y="{y}" width="{width}" height="{_BAR}" '
                f'fill="{_COLOURS[side]}"/>',
                f'<text x="{_LEFT + width + 6}" y="{y + 13}">{side} {time:.2f} ms{note}</text>',
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
            f'height="{_TOP + len(ours) * _ROW}" font-family="sans-serif" font-size="13" '
            f'fill="{_TEXT}">',
            *shapes,
            "</svg>\n",
        ]
    )
