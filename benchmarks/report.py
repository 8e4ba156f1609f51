"""Benchmark rows as text, as the tables of docs/performance.md, and as its plot."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def duration(seconds):
    scale, unit = next(
        (s, u) for s, u in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")] if seconds >= s or u == "ns"
    )
    return f"{float(f'{seconds / scale:.3g}'):g} {unit}"


def ratios(row):
    """Each peer, its time over ours, and the target if there is one."""
    ours = row["seconds"]["ours"]
    return [(peer, time / ours, row["targets"].get(peer)) for peer, time in row["seconds"].items() if peer != "ours"]


def missed(row):
    if "seconds" not in row:
        return not row["met"]
    return _sends_too_much(row) or any(target and ratio < target for _, ratio, target in ratios(row))


def _sends_too_much(row):
    return "bytes" in row["targets"] and row["bytes"]["ours"] > row["targets"]["bytes"]


def _measured(row, who):
    return duration(row["seconds"][who]) + (f" ({row['bytes'][who]:.2f} S)" if "bytes" in row else "")


def cells(row):
    if "seconds" not in row:
        return [row["name"], row["found"], row["limit"] + " **missed**" * missed(row)]
    peers = "; ".join(
        f"{peer} {_measured(row, peer)}, **{ratio:.{1 if ratio > 3 else 2}f}x**" for peer, ratio, _ in ratios(row)
    )
    targets = "; ".join(
        f"{target:.2g}x" + " **missed**" * (ratio < target) for _, ratio, target in ratios(row) if target
    )
    if "bytes" in row["targets"]:
        targets += f"; {row['targets']['bytes']} S" + " **missed**" * _sends_too_much(row)
    return [row["name"], _measured(row, "ours"), peers, targets]


def line(row):
    name, *rest = (cell.replace("**", "") for cell in cells(row))
    return f"  {name:52} {' | '.join(filter(None, rest))}"


def table(rows):
    header = (
        ["work", "shardparam", "peer, and its time over ours", "target"]
        if "seconds" in rows[0]
        else ["what", "measured", "limit"]
    )
    columns = [column for column in zip(header, *map(cells, rows)) if any(column[1:])]
    head, *body = zip(*columns)
    return "\n".join("| " + " | ".join(row) + " |" for row in [head, ["---"] * len(head), *body])


def plot(rows):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot, ticker

    bars = [
        (f"{row['name']} / {peer}", ratio, target)
        for row in rows
        for peer, ratio, target in ratios(row)
        if target and target >= 1
    ]
    names, found, targets = zip(*reversed(bars))
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardparam", "font.size": 9}):
        figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(bars) + 0.8), layout="constrained")
        colours = ["#3b7dbf" if ratio >= target else "#d9822b" for ratio, target in zip(found, targets)]
        axes.barh(names, [ratio - 1 for ratio in found], left=1, color=colours)
        axes.scatter(targets, names, marker="|", s=220, color="black", label="target", zorder=3)
        for name, ratio, target in bars:
            axes.text(max(ratio, target) * 1.04, name, f"{ratio:.1f}x", va="center")
        axes.set(
            xscale="log",
            xlim=(min(1, *found) * 0.9, max(found) * 1.4),
            xlabel="the peer's time over shardparam's",
            xticks=[0.2, 0.5, 1, 2, 3, 5, 10, 20],
        )
        axes.xaxis.set(major_formatter=ticker.FormatStrFormatter("%gx"), minor_formatter=ticker.NullFormatter())
        axes.legend(loc="lower right")
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None})


def write_docs(sections):
    """Replace what stands between a section's markers, if it has any. Of the sweep, show only where a peer wins."""
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, rows in sections.items():
        if name == "sweep":
            rows = [row for row in rows if ratios(row)[0][1] < 0.9]
        text = re.sub(
            rf"(<!-- {name} -->\n).*?(<!-- end -->)",
            lambda m, rows=rows: f"{m[1]}{table(rows)}\n{m[2]}",
            text,
            flags=re.S,
        )
    page.write_text(text)
    if "targets" in sections:
        plot(sections["targets"] + sections.get("shapes", [])[-1:] + sections.get("gigabit", []))
