"""A whole load test: greet the server, then let the levels take turns, storing each trial as it ends."""

import shlex
import uuid
from collections.abc import Callable

from msgspec.structs import asdict, replace

from tokendyno.errors import TokendynoError
from tokendyno.git import git_state
from tokendyno.measure.host import portable_path
from tokendyno.measure.serving.capacity import ATTAINMENT, Capacity, find_capacity
from tokendyno.measure.serving.crew import deferred_interrupt, run_job
from tokendyno.measure.serving.driver import Job, drive, run_loop
from tokendyno.measure.serving.handshake import greet
from tokendyno.measure.serving.plan import Plan
from tokendyno.measure.serving.tally import Tally
from tokendyno.measure.serving.texts import Writer, read_prompts
from tokendyno.measure.serving.trials import trial_from
from tokendyno.records import Provenance, Result, Workload
from tokendyno.records.clock import now
from tokendyno.records.identity import digest, run_result_id
from tokendyno.records.names import model_name
from tokendyno.records.wording import run_flags
from tokendyno.store import Store
from tokendyno.version import __version__


class LoadTest:
    """`report` hears of each stored trial, as a result that holds only it."""

    def __init__(self, plan: Plan, store: Store, report: Callable[[Result], None] = lambda _: None) -> None:
        self._plan, self._store, self._report = plan, store, report
        self._own_prompts = read_prompts(plan.prompts, plan.server.endpoint) if plan.prompts else ()
        writer = Writer(plan.tokenizer)
        store.add([])  # a store that cannot be written to should stop the test before it loads a server
        self._greeting = run_loop(greet(plan, writer))
        self._setup = replace(plan.setup, options=self._options() | plan.setup.options)
        self._run_id, self._git_state = uuid.uuid4().hex, git_state(plan.commit)
        self._headers: dict[Workload, Result] = {}
        self._prompts_used = 0

    def run(self) -> Capacity | None:
        if self._plan.find_capacity:
            return find_capacity(self._plan.levels[0].request_rate or 1, self._meets_objective)
        for number in range(self._plan.trials):  # in turns, so that a drift in the server touches all levels alike
            for level in self._plan.levels:
                self._trial(level, number)
        return None

    def results(self) -> list[Result]:
        """What is stored so far, also after an interruption."""
        return [self._store.result(header.id) for header in self._headers.values()]

    def _meets_objective(self, rate: float) -> bool:
        level = replace(self._plan.levels[0], request_rate=rate)
        good = sent = 0
        for number in range(self._plan.trials):
            tally = self._trial(level, number)
            if "itl" in self._plan.slo and tally.totals["new_uncounted"]:
                raise TokendynoError("The server gives no token counts, so ITL is unknown. Take itl out of --slo.")
            good, sent = good + tally.totals["good"], sent + len(tally.e2e_s) + tally.failures.total()
        return good > 0 and good >= ATTAINMENT * sent

    def _trial(self, level: Workload, number: int) -> Tally:
        plan, (client, texts, notes) = self._plan, self._greeting
        assert level.new_tokens
        # The user's prompts stay out of the warm-up, which would put them in the server's cache.
        warmup = Job(client, texts[level.prompt_tokens], level.new_tokens, level.concurrency or 1, None, plan.warmup)
        job = Job(
            client,
            warmup.texts._replace(own=self._own_prompts),
            level.new_tokens,
            level.concurrency,
            level.request_rate,
            *plan.bounds(level),
            plan.arrivals,
            plan.slo,
            self._prompts_used,
        )
        if number == 0 and plan.warmup:
            with deferred_interrupt() as is_interrupted:
                drive(warmup, is_interrupted)
        with deferred_interrupt() as is_interrupted:
            tally = run_job(job, plan.processes, is_interrupted)
            self._prompts_used += tally.prompts_used
            if tally.e2e_s or tally.failures:
                header = self._headers.get(level) or self._header(level)
                result = replace(header, trials=(trial_from(tally, job, level, number, notes),))
                self._store.add([result])
                self._headers[level] = header
                self._report(result)
        return tally

    def _header(self, level: Workload) -> Result:
        server = self._plan.server
        machine = self._plan.machine or server.label
        model = model_name(server.without_secrets(self._greeting.client.model)) or "unnamed"
        commit, branch = self._git_state
        command = server.without_secrets(self._command(machine, model, level))
        provenance = Provenance("load", now(), {"tokendyno": __version__}, None, commit, branch, command)
        result_id = run_result_id(self._run_id, machine, model, self._setup, level)
        return Result(result_id, machine, model, self._setup, level, provenance)

    def _options(self) -> dict[str, str]:
        """What changes the meaning of the figures. Defaults are left out, as they are for imported results."""
        plan = self._plan
        options = {
            "endpoint": plan.server.endpoint != "chat" and plan.server.endpoint,
            "arrivals": plan.arrivals != "poisson" and plan.arrivals,
            "shared_prefix": plan.shared_prefix,
            "prompts": self._own_prompts and digest(self._own_prompts)[:8],
            "slo": ",".join(f"{name}={limit * 1000:.10g}ms" for name, limit in plan.slo.items()),
        }
        return {key: str(value) for key, value in options.items() if value}

    def _command(self, machine: str, model: str, level: Workload) -> str:
        """The word URL stands for the address, which is never stored."""
        plan = self._plan
        flags = {"model": model, "machine": machine, "concurrency": level.concurrency, "rate": level.request_rate}
        flags |= {key.replace("_", "-"): value for key, value in self._options().items()}
        flags |= {
            key: path and portable_path(path)
            for key, path in (("prompts", plan.prompts), ("tokenizer", plan.tokenizer))
        }
        for key in ("requests", "duration_s", "trials", "warmup", "processes", "timeout_s"):
            if getattr(plan, key) != Plan._field_defaults[key]:
                flags[key.removesuffix("_s")] = getattr(plan, key)
        words = [word for key, value in flags.items() if value is not None for word in (f"--{key}", str(value))]
        return shlex.join(["tokendyno", "load", "URL", *words, *run_flags(asdict(plan.setup) | asdict(level))])
