"""From a tally to a stored trial, with the doubts that it raises."""

from collections.abc import Iterator
from statistics import median

from tokendyno.measure.serving.driver import Job
from tokendyno.measure.serving.tally import Tally
from tokendyno.records import Note, Summary, Trial, Workload
from tokendyno.records.clock import now

BUSY_CPU = 0.85
# A stamp is late by the lag at most. Below the first figure it is the system's usual jitter.
LAG_FLOOR_S, LAG_SHARE_OF_TTFT = 0.01, 0.25
LENGTH_TOLERANCE = 0.05
_TOKENS_A_CHUNK = 1.5
_OPENING_TOKENS = 2  # a start token and a chance first word are cached in any run


def trial_from(tally: Tally, job: Job, level: Workload, number: int, notes: list[Note]) -> Trial:
    completed, failed = len(tally.e2e_s), tally.failures.total()
    causes = "; ".join(f"{count} {cause} ({tally.details[cause]})" for cause, count in tally.failures.most_common())
    notes = list(notes)
    if tally.cut_short:
        message = f"A trial {tally.cut_short}. It covers only the finished requests, so its throughput reads low."
        notes.append(Note("partial", message))
    if completed:
        notes += [Note("failures", f"Failed requests are left out of the latencies: {causes}.")] * bool(failed)
        notes += [*_count_notes(tally, job, level), *_load_notes(tally, job)]
    series = {"ttft_s": tally.ttft_s, "itl_s": tally.itl_s, "e2e_s": tally.e2e_s}
    return Trial(
        str(number),
        "ok" if completed else "failed",
        None if completed else f"No request succeeded: {causes or 'none had finished'}.",
        now(),
        samples={key: [round(value, 7) for value in values] for key, values in series.items() if values},
        summaries=_figures(tally, job) if completed else {},
        completed=completed,
        failed=failed,
        failures=dict(tally.failures),
        notes=tuple(notes),
    )


def _figures(tally: Tally, job: Job) -> dict[str, Summary]:
    totals = tally.totals
    amounts = {"samples_per_s": len(tally.e2e_s)}
    if not totals["new_uncounted"]:
        amounts["e2e_tokens_per_s"] = totals["new_tokens"]
        if not totals["prompt_uncounted"]:
            amounts["total_tokens_per_s"] = totals["new_tokens"] + totals["prompt_tokens"]
    if job.slo and not ("itl" in job.slo and totals["new_uncounted"]):
        amounts["goodput_per_s"] = totals["good"]
    figures = {key: amount / tally.seconds for key, amount in amounts.items()}
    figures |= {"client_lag_p99_s": _lag(tally), "client_cpu_pct": 100 * tally.cpu_share}
    if gap := tally.gaps.percentile(99):
        figures["gap_p99_s"] = gap
    summaries = {key: Summary(mean=value) for key, value in figures.items()}
    if tally.itl_s:
        summaries["decode_tokens_per_s"] = Summary(median=1 / median(tally.itl_s))
    return summaries


def _lag(tally: Tally) -> float:
    return max(tally.loop_lag.percentile(99) or 0, tally.send_lag.percentile(99) or 0)


def _count_notes(tally: Tally, job: Job, level: Workload) -> Iterator[Note]:
    totals, completed = tally.totals, len(tally.e2e_s)
    if uncounted := max(totals["new_uncounted"], totals["prompt_uncounted"]):
        yield Note(
            "no_usage",
            f"The server gave no token counts for {uncounted} of {completed} replies. Chunks are not tokens, "
            "so the lengths are unchecked, and the rates that need a count are unknown.",
        )
    if not totals["prompt_uncounted"]:
        prompt, cached = totals["prompt_tokens"] / completed, totals["cached_tokens"] / completed
        if level.prompt_tokens and abs(prompt - level.prompt_tokens) > max(LENGTH_TOLERANCE * level.prompt_tokens, 1):
            yield Note(
                "prompt_length",
                f"Prompts averaged {prompt:.0f} tokens by the server's count, not {level.prompt_tokens}. "
                "A chat template sets a least length; above that, --tokenizer makes them exact.",
            )
        if cached > _OPENING_TOKENS:
            cause = "as --shared-prefix intends" if job.texts.prefix else "as with a chat template or a repeated prompt"
            yield Note(
                "cached_prompt", f"On average {cached:.0f} of {prompt:.0f} prompt tokens came from a cache, {cause}."
            )
    if not totals["new_uncounted"]:
        new = totals["new_tokens"] / completed
        if abs(new / job.new_tokens - 1) > LENGTH_TOLERANCE:
            yield Note(
                "output_length",
                f"Replies averaged {new:.1f} tokens, not {job.new_tokens}. The server does not hold a reply to an "
                "exact length; the rates use the true counts.",
            )
        if (each := totals["new_tokens"] / totals["chunks"]) > _TOKENS_A_CHUNK:
            yield Note(
                "batched_chunks",
                f"A chunk held {each:.1f} tokens on average. Gap p99 is between chunks, and ITL reads low "
                "where a reply's first chunk holds several.",
            )


def _load_notes(tally: Tally, job: Job) -> Iterator[Note]:
    lag = _lag(tally)
    is_late = lag > max(LAG_FLOOR_S, LAG_SHARE_OF_TTFT * median(tally.ttft_s))
    if is_late or tally.cpu_share > BUSY_CPU or tally.failures["client"]:
        yield Note(
            "client_limited",
            f"The client used {tally.cpu_share:.0%} of a core and ran up to {lag * 1000:.0f} ms late, so the server "
            "may be faster than shown. Try more --processes, or a client machine with idle cores.",
        )
    if not job.rate and job.concurrency and tally.prompts_used < job.concurrency:
        yield Note(
            "underfilled",
            f"{tally.prompts_used} requests cannot keep {job.concurrency} in flight. Give more --requests.",
        )
    if job.texts.own and job.first_prompt + tally.prompts_used > len(job.texts.own):
        yield Note(
            "repeated_prompts",
            f"The file's {len(job.texts.own)} prompts were sent more than once. A prefix cache would lower TTFT.",
        )
