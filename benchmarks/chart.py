"""Draws docs/speed.svg from the first tables in docs/performance.md."""

import re
from pathlib import Path

_DOCS = Path(__file__).parent.parent / "docs"
_COLUMNS = ("Prefill 512", "Decode, 1 client", "Decode, 16 clients")
_LEFT, _TOP, _PANEL, _BAR, _ROW = 80, 62, 240, 150, 46  # pixels


def rates() -> dict[str, list[tuple[float, float]]]:
    """For each tier and column: ours, and the best peer's."""
    found: dict[str, list[tuple[float, float]]] = {}
    for tier, body in re.findall(
        r"^\| SmolLM2-1.7B-Instruct, (cpu-\w+) .*\n.*\n((?:\|.*\n)+)", (_DOCS / "performance.md").read_text(), re.M
    ):
        ours, *peers = ([float(cell) for cell in line.split("|")[2:5]] for line in body.splitlines()[:-1])
        found.setdefault(tier, [(rate, max(peer[column] for peer in peers)) for column, rate in enumerate(ours)])
    return found


def main() -> None:
    tiers = rates()
    width, height = _LEFT + _PANEL * len(_COLUMNS), _TOP + _ROW * len(tiers)
    title = 'SmolLM2-1.7B, tokens a second: <tspan fill="#0b63ce">tierserve</tspan> and the best peer'
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="8" y="20" font-weight="bold">{title}</text>',
    ]
    shapes += [f'<text x="8" y="{_TOP + _ROW * row + 20}">{tier}</text>' for row, tier in enumerate(tiers)]
    for column, name in enumerate(_COLUMNS):
        x, most = _LEFT + _PANEL * column, max(max(pairs[column]) for pairs in tiers.values())
        shapes.append(f'<text x="{x}" y="{_TOP - 12}">{name}</text>')
        for row, pairs in enumerate(tiers.values()):
            for side, (rate, colour) in enumerate(zip(pairs[column], ("#0b63ce", "#999"), strict=True)):
                y, length = _TOP + _ROW * row + 17 * side, round(_BAR * rate / most)
                shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="15" fill="{colour}"/>')
                shapes.append(f'<text x="{x + length + 5}" y="{y + 12}">{rate:.3g}</text>')
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    (_DOCS / "speed.svg").write_text("\n".join([opening, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
