"""A bar chart of rates, as SVG."""


def draw(rates):
    rows = []
    for place, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: item[1])):
        y, width = 44 + place * 34, 400 * rate / max(rates.values())
        colour = "#98a1b2" if name in ("pgqueuer", "graphile worker", "bare aiohttp") else "#4f5bd5"
        rows.append(
            f'<text x="124" y="{y + 17}" text-anchor="end">{name}</text>'
            f'<rect x="134" y="{y}" width="{width:.0f}" height="24" rx="3" fill="{colour}"/>'
            f'<text x="{142 + width:.0f}" y="{y + 17}">{rate:,.0f}</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{56 + len(rates) * 34}" '
        'font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="#fff"/>'
        '<text x="16" y="26" font-weight="bold">Events delivered a second, by one process</text>\n'
        + "\n".join(rows)
        + "\n</svg>\n"
    )
