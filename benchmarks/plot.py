"""Draws the cost against the number of ranks as an SVG with three small panels."""

import math

PANELS = (
    ("seconds", "deadline to report, s", 1),
    ("mb", "leader's peak memory, MB", 1),
    ("load", "leader's CPU, % of a core", 100),
)


def svg(results):
    parts = ['<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 230" font-family="sans-serif" font-size="12">']
    parts.append('<rect width="840" height="230" fill="white"/>')
    low, high = (math.log(results[index]["ranks"]) for index in (0, -1))
    for panel, (key, title, scale) in enumerate(PANELS):
        left, top = 40 + 280 * panel, max(result[key] for result in results)
        xs = [left + 200 * (math.log(result["ranks"]) - low) / (high - low) for result in results]
        ys = [180 - 130 * result[key] / top for result in results]
        points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys))
        parts.append(f'<text x="{left - 15}" y="20" font-weight="bold">{title}</text>')
        parts.append(f'<path d="M{left - 15} 180h230" stroke="gray"/>')
        parts.append(f'<polyline points="{points}" fill="none" stroke="steelblue" stroke-width="2"/>')
        for result, x, y in zip(results, xs, ys):
            value = f"{round(result[key] * scale, 2):.3g}"
            parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3" fill="steelblue"/>')
            parts.append(f'<text x="{x:.0f}" y="{y - 10:.0f}" text-anchor="middle">{value}</text>')
            parts.append(f'<text x="{x:.0f}" y="196" font-size="11" text-anchor="middle">{result["ranks"]}</text>')
        parts.append(f'<text x="{left + 100}" y="218" text-anchor="middle">simulated ranks (log scale)</text>')
    return "\n".join([*parts, "</svg>", ""])
