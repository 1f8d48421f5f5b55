"""`tokendyno ops` against HolisticTraceAnalysis's kernel breakdown, on a real GPU trace repeated to 385,000 events.

python benchmarks/ops_against_hta.py sampled_rank-0.json.gz [FACTOR] [--alone]
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import TOKENDYNO, peer_environment, profile_options, show, timed, typical

EVENTS = 385_000
IDS = ("correlation", "External id")
# The peer drops the last step unless told otherwise, and counts copies as a third type of kernel.
PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
_, kernels = analysis.get_gpu_kernel_breakdown(visualize=False)
print(kernels[kernels["kernel_type"] != "MEMORY"]["sum (us)"].sum() * 1000)
"""


def repeat(source: Path, target: Path, wanted: float) -> int:
    """Write copies one after another in time, each with its own ids. Returns the number of events."""
    data = source.read_bytes()
    trace = json.loads(gzip.decompress(data) if source.suffix == ".gz" else data)
    events = trace.pop("traceEvents")
    spans = [event for event in events if event["ph"] == "X"]
    others = [event for event in events if event["ph"] == "M"]
    period = int(max(span["ts"] + span["dur"] for span in spans) - min(span["ts"] for span in spans)) + 1000
    stride = 1 + max(span.get("args", {}).get(key, 0) for span in spans for key in IDS)
    copies = max(1, round(wanted / len(spans)))

    def shifted(span: dict[str, Any], copy: int) -> dict[str, Any]:
        args = {key: value + copy * stride if key in IDS else value for key, value in span.get("args", {}).items()}
        name = span["name"]
        if name.startswith("ProfilerStep#"):
            name = f"ProfilerStep#{int(name.partition('#')[2]) + 1000 * copy}"
        return span | {"name": name, "ts": span["ts"] + copy * period, "args": args}

    with target.open("w") as file:
        file.write(json.dumps(trace | {"traceEvents": others})[:-2])
        for copy in range(copies):
            file.write("," if copy or others else "")
            file.write(json.dumps([shifted(span, copy) for span in spans], indent=2)[1:-1])
        file.write("]}")
    return copies * len(spans) + len(others)


def main() -> None:
    options = profile_options(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        events = repeat(options.profile, path, EVENTS * options.factor)
        print(f"{events:,} events, {path.stat().st_size / 1e6:.0f} MB")
        ours = typical(TOKENDYNO, "ops", path, "--format", "json")
        show("tokendyno", ours)
        if options.alone:
            return
        theirs = timed(peer_environment("hta", "HolisticTraceAnalysis==0.5.0") / "python", "-c", PEER, folder)
    show("HolisticTraceAnalysis", theirs)
    print(f"{theirs.seconds / ours.seconds:.1f} times as fast, in {ours.peak_mb / theirs.peak_mb:.2f} of the memory")
    our_total, their_total = json.loads(ours.stdout)["total_ns"], float(theirs.stdout.split()[-1])
    if abs(our_total - their_total) > 1e-6 * our_total:
        sys.exit(f"The kernel totals differ: {our_total:,} ns here, {their_total:,.0f} ns there.")
    print(f"Both total {our_total:,} ns of kernels.")


if __name__ == "__main__":
    main()
