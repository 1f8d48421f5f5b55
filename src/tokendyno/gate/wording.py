"""A finding in words, the same in the terminal, in Markdown and in JUnit."""

from tokendyno.gate.report import Finding
from tokendyno.records.metrics import METRICS
from tokendyno.records.wording import counts_in_words, duration, short_operator


def value_words(metric: str, value: float | None) -> str:
    if value is None:
        return "–"
    if metric in METRICS:
        return f"{METRICS[metric].format(value)} {METRICS[metric].unit}".strip()
    if metric.endswith(("_ns", "[ns]")):
        return duration(value)
    return duration(value * 1e9) if metric == "wall_s" else f"{value:,.6g}"


def change_words(finding: Finding) -> str:
    if finding.ratio is None:
        return ""
    interval = f" ({finding.low - 1:+.1%} to {finding.high - 1:+.1%})" if finding.low and finding.high else ""
    return f"{finding.ratio - 1:+.1%}{interval}"


def reference_words(finding: Finding) -> str:
    """What the candidate is held against."""
    if finding.min is None and finding.max is None:
        return value_words(finding.metric, finding.baseline)
    lower, upper = (value_words(finding.metric, bound) for bound in (finding.min, finding.max))
    return f"≤ {upper}" if finding.min is None else f"≥ {lower}" if finding.max is None else f"{lower} to {upper}"


def advice(finding: Finding) -> list[str]:
    """What an inconclusive finding still says, and the operators behind a regression."""
    lines = []
    if finding.outcome == "inconclusive":
        if finding.ruled_out is not None:
            lines.append(f"Worse by more than {finding.ruled_out:.1%} is ruled out.")
        elif min(finding.baseline_trials or 0, finding.candidate_trials or 0) < 2:
            lines.append("One trial on a side gives no interval.")
        if finding.more_trials:
            lines.append(f"About {counts_in_words(**{'more trial': finding.more_trials})} a side would decide.")
    if finding.operators:
        causes = [
            f"{short_operator(row['name'])} {duration(row['delta_ns'], signed=True)}" for row in finding.operators
        ]
        lines.append(f"Slower operators: {'; '.join(causes)}.")
    return lines


def sentence(finding: Finding) -> str:
    figure, change = value_words(finding.metric, finding.candidate), change_words(finding)
    head = f"{finding.name}: {finding.metric} {finding.outcome}, {figure} against {reference_words(finding)}"
    return " ".join([f"{head}, {change}." if change else f"{head}.", *advice(finding)])
