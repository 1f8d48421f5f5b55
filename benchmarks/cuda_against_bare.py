"""What `tokendyno run` reports on an NVIDIA GPU, over what a bare synchronised loop and nvidia-smi give.

Arguments: rounds, model. The two take turns, each in fresh processes. It needs the first card to itself.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path

os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # nvidia-smi's order
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import may wake CUDA, which then fails after a fork

import numpy as np
import torch
from common import describe_ratios, timed
from transformers import AutoModelForCausalLM, GenerationConfig

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
MODEL = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WORKLOADS = ((1, 128), (32, 2048))  # batch size and prompt tokens: one bound by launches, one by the GPU
NEW_TOKENS = 32
ITERATIONS = 5
WINDOW_S = 2.5
SMI = ("nvidia-smi", "--id=0", "--format=csv,noheader,nounits")
MB_A_MIB = 2**20 / 1e6


def reported(folder: Path) -> dict[tuple[int, int], dict]:
    (small, short), (large, long) = WORKLOADS
    sweep = folder / "sweep.toml"
    sweep.write_text(
        f"batch_size = [{small}, {large}]\nprompt_tokens = [{short}, {long}]\n"
        f"exclude = [{{batch_size = {small}, prompt_tokens = {long}}}, "
        f"{{batch_size = {large}, prompt_tokens = {short}}}]"
    )
    flags = f"--device cuda --dtype bfloat16 --new-tokens {NEW_TOKENS} --iterations {ITERATIONS} --trials 1"
    command = (sys.executable, "-m", "tokendyno", "run", sweep, MODEL, *flags.split())
    rows = json.loads(timed(*command, "--store", folder / "store.db", "--format", "json").stdout)
    if failed := [row["reason"] for row in rows if row["status"] != "ok"]:
        sys.exit(failed[0])
    return {(row["batch_size"], row["prompt_tokens"]): row for row in rows}


def bare(batch_size: int, prompt_tokens: int) -> dict[str, float]:
    empty_mb = used_mb()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, device_map="cuda", use_kernels=False)
    model.generation_config = GenerationConfig(do_sample=False)  # with no end token

    def seconds(new_tokens: int = NEW_TOKENS) -> float:
        ids = torch.randint(model.config.vocab_size, (batch_size, prompt_tokens), device="cuda")
        mask = torch.ones_like(ids)
        torch.cuda.synchronize()
        started = time.perf_counter()
        model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds(), seconds()
    torch.cuda.reset_peak_memory_stats()
    e2e = statistics.median(seconds() for _ in range(ITERATIONS))
    memory = {
        "memory_allocated_mb": torch.cuda.max_memory_allocated() / 1e6,
        "memory_reserved_mb": torch.cuda.max_memory_reserved() / 1e6,
        "memory_used_mb": used_mb() - empty_mb,
    }
    kwh = joules_a_call(seconds) / 3.6e6
    ttft = statistics.median(seconds(1) for _ in range(ITERATIONS))
    times = {"ttft_s": ttft, "itl_s": (e2e - ttft) / (NEW_TOKENS - 1), "e2e_s": e2e}
    return times | memory | {"tokens_per_kwh": batch_size * NEW_TOKENS / kwh}


def used_mb() -> float:
    return float(subprocess.check_output([*SMI, "--query-gpu=memory.used"])) * MB_A_MIB


def joules_a_call(work: Callable[[], object]) -> float:
    """The integral of the card's power samples, where tokendyno reads its energy counter.

    It has a window of its own, so that the polling cannot slow the timed loop.
    """
    query = ("--query-gpu=timestamp,power.draw.instant", "--loop-ms=50")
    with subprocess.Popen([*SMI, *query], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            work()  # while the sampler starts
            began, calls = time.time(), 0
            while time.time() - began < WINDOW_S:
                work()
                calls += 1
            ended = time.time()
            time.sleep(0.2)
        finally:
            sampler.terminate()
        lines = [line.split(",") for line in sampler.stdout if line.endswith("\n")]
    at = [datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").timestamp() for stamp, _ in lines]
    if not at or at[0] > began or at[-1] < ended:
        raise RuntimeError("nvidia-smi's samples do not cover the window")
    watts = np.interp(np.linspace(began, ended, 10_000), at, [float(power) for _, power in lines])
    return watts.mean() * (ended - began) / calls


def bare_in_fresh_process(workload: tuple[int, int]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
        return fresh.submit(bare, *workload).result()


pairs = {workload: [] for workload in WORKLOADS}
with tempfile.TemporaryDirectory() as scratch:
    for number in range(ROUNDS):
        ours = reported(Path(scratch)) if number % 2 else None
        theirs = {workload: bare_in_fresh_process(workload) for workload in WORKLOADS}
        ours = ours or reported(Path(scratch))
        for workload in WORKLOADS:
            pairs[workload].append((ours[workload], theirs[workload]))
            both = {key: (ours[workload][key], value) for key, value in theirs[workload].items()}
            print(f"Round {number + 1}, {workload}: {json.dumps(both)}", file=sys.stderr)

for (batch_size, prompt_tokens), measured in pairs.items():
    row = measured[0][0]
    print(f"{row['machine']}, {row['model']}, batch {batch_size}, {prompt_tokens} in, {NEW_TOKENS} out")
    for key in measured[0][1]:
        if any(one[key] is None for one, _ in measured):
            print(f"  {key}: not reported")
            continue
        ours, theirs = (statistics.median(each[key] for each in side) for side in zip(*measured, strict=True))
        ratios = describe_ratios([one[key] / other[key] for one, other in measured])
        print(f"  {key}: ours {ours:.5g}, bare {theirs:.5g}, ratio {ratios}")
    notes = Counter(note["code"] for one, _ in measured for note in one["notes"] if note["code"] != "single_trial")
    print("  notes:", dict(notes) or "none")
