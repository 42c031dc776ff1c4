"""The results of compare_cpu.py, as Markdown and as a chart."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Entry:
    name: str
    value: float
    setting: str = ""
    check: str = ""
    passed: bool = True


@dataclass
class Row:
    job: str
    unit: str  # A rate ends in "/s". Of anything else, less is better.
    entries: list[Entry] = field(default_factory=list)  # legere's comes first.
    not_run: dict[str, str] = field(default_factory=dict)

    def ratio(self, peer: Entry) -> float:
        """How many times better legere is."""
        ours = self.entries[0].value
        return ours / peer.value if self.unit.endswith("/s") else peer.value / ours

    def markdown(self) -> str:
        lines = []
        for i, entry in enumerate(self.entries):
            value = f"{entry.value:,.{2 if entry.value < 100 else 0}f} {self.unit}"
            ratio = f"{self.ratio(entry):.2f}" if i > 0 else ""
            check = entry.check + ("" if entry.passed else " **failed**")
            lines.append([entry.name, value, ratio, check, entry.setting])
        lines += [[name, "not run", "", "", reason] for name, reason in self.not_run.items()]
        return "\n".join(f"| {'' if i else self.job} | {' | '.join(line)} |" for i, line in enumerate(lines))


HEADER = "| Job | Runner | Result | legere's ratio | Outputs | Setting |\n|---|---|---|---|---|---|"


def summary(rows: list[Row]) -> str:
    lines = ["| Job | Best peer | legere's ratio |", "|---|---|---|"]
    for row in rows:
        if len(row.entries) > 1:
            best = min(row.entries[1:], key=row.ratio)
            lines.append(f"| {row.job} | {best.name} | {row.ratio(best):.2f} |")
    return "\n".join(lines)


def write_chart(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    bars = [(f"{row.job}: {peer.name}", row.ratio(peer)) for row in rows for peer in row.entries[1:]]
    if not bars:
        return
    labels, ratios = zip(*bars, strict=True)
    figure = Figure(figsize=(9, 1 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if ratio >= 1 else "#c44536" for ratio in ratios]
    drawn = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(*ratios, 1) / 1.3, max(*ratios, 1) * 1.4)
    axes.set_ylim(len(bars), -1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("legere's ratio to the peer (above 1, legere is ahead)")
    axes.tick_params(axis="y", labelsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
