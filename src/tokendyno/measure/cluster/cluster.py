"""A cluster as the runner sees it: something that makes a plan, and works through chores."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from msgspec.structs import replace

from tokendyno.errors import TokendynoError
from tokendyno.measure.bench import Chore, Done
from tokendyno.measure.cluster.assignment import Choice, choices_by_request, one_kind_each
from tokendyno.measure.cluster.connection import connected
from tokendyno.measure.cluster.dispatch import Dispatch
from tokendyno.measure.cluster.kinds import Kind, label_kinds
from tokendyno.measure.cluster.link import RayLink
from tokendyno.measure.cluster.revisions import with_absolute_paths
from tokendyno.measure.cluster.seats import Need, Seat, Seats
from tokendyno.measure.plan import Planner, Task, distinct
from tokendyno.measure.resume import without_stored_trials
from tokendyno.measure.sweep import Sweep
from tokendyno.records import Result
from tokendyno.records.fields import parse_number
from tokendyno.records.identity import digest
from tokendyno.store import Store

WAIT_SETTING = "TOKENDYNO_RAY_WAIT"
_DEFAULT_WAIT_S = 300
_GRACE_S = 15  # a node that has not let us in by then is busy with another job


@contextmanager
def open_cluster(address: str, sweep: Sweep, say: Callable[[str], None]) -> Iterator["Cluster"]:
    if card := next((name for name in map(str, sweep.axes.get("device", [])) if ":" in name), None):
        raise TokendynoError(f"--device {card} names one machine's card, and Ray chooses the card. Give --device cuda.")
    patience_s = parse_number(WAIT_SETTING, os.environ.get(WAIT_SETTING) or _DEFAULT_WAIT_S, whole=False, minimum=0)
    with connected(address), closing(Cluster(RayLink(), sweep, patience_s, say)) as cluster:
        yield cluster


class Cluster:
    def __init__(self, link: RayLink, sweep: Sweep, patience_s: float, say: Callable[[str], None]) -> None:
        self._sweep, self._patience_s, self._say = with_absolute_paths(sweep), patience_s, say
        self._seats = Seats(link, self._sweep, say)
        self._needs: dict[str, Need] = {}

    def plan(self, store: Store, *, each_machine: bool, resume: bool) -> list[Task]:
        surveys = [seat.survey for seat in self._survey(every_node=each_machine or resume)]
        seats = Counter(kind for survey in surveys for kind in dict(survey))
        stored, renamed = store._own_runs(), store._machine_names()
        labels = label_kinds(list(seats), self._sweep.machine, stored, renamed)
        requests = choices_by_request(surveys, labels, Planner(self._sweep))

        def resumed(choices: list[Choice]) -> list[Task]:
            tasks = {choice.task.result.id: choice.task for choice in choices}
            if not resume:
                return [choice.task for choice in choices]
            for kind in seats:  # a label alone does not vouch for the hardware
                own = [choice.task for choice in choices if choice.kind is kind]
                rest = without_stored_trials(own, list(filter(kind.measured, stored)), renamed)
                tasks |= {task.result.id: after for task, after in zip(own, rest, strict=True)}
            return [tasks[choice.task.result.id] for choice in choices]

        chosen = [choice for choices in requests for choice in choices]
        if not each_machine:
            begun = {
                choice.task.result.id: len(choice.task.trials) - len(rest.trials)
                for choice, rest in zip(chosen, resumed(chosen), strict=True)
            }
            requests = [[own._replace(begun=begun[own.task.result.id]) for own in choices] for choices in requests]
            chosen = one_kind_each(requests, seats.__getitem__)
        by_task = {id(choice.task): choice for choice in chosen}
        chosen = [by_task[id(task)] for task in distinct((choice.task for choice in chosen), self._sweep)]
        tasks = resumed(chosen)
        for choice, task in zip(chosen, tasks, strict=True):
            self._needs[task.result.id] = Need.of(choice.kind, task.job.checkpoint, task.job.setup)
        if resume and not each_machine:
            self._mention_absent_kinds(tasks, stored, list(seats))
        return tasks

    def prepare_ahead(self, tasks: list[Task]) -> None:
        """Nothing: a node fetches only the models whose trials it gets, in the seat that it holds for them."""

    def work(self, chores: list[Chore], starting: Callable[[Chore], None] = lambda chore: None) -> Iterator[Done]:
        return Dispatch(chores, self._needs, self._seats, self._patience_s, self._say).run(starting)

    def close(self) -> None:
        self._seats.close()

    def _survey(self, *, every_node: bool) -> list[Seat]:
        """Busy nodes are waited for as long as it takes if all are, for a while if `every_node`, and else not."""
        seats, started, is_late = self._seats, time.monotonic(), False
        surveyed: dict[Seat, None] = {}
        while True:
            surveyed |= dict.fromkeys(seat for seat in seats.held if seat.state == "idle")
            nodes = seats.nodes()
            unknown = [node for node in nodes if node not in seats.abilities]
            for node in unknown:
                seats.want(node, seats.surveys_whole(node), max(1, node.gpus))
            waited = time.monotonic() - started
            if not any(seat.state == "surveying" for seat in seats.held):
                if not unknown or (surveyed and waited > max(_GRACE_S, self._patience_s * every_node)):
                    break
                if waited > _GRACE_S and not is_late:
                    is_late = True
                    limit = f", for up to {self._patience_s:g} s" if surveyed else ""
                    self._say(f"Waiting for {len(unknown)} of {len(nodes)} nodes, which other jobs are using{limit}.")
            for seat in [seat for seat in seats.held if is_late and surveyed and seat.state == "idle"]:
                seats.release(seat)  # the other job may be waiting for it
            list(seats.wait())
        if not surveyed:
            cause = "can run this sweep" if seats.left_out else "has CPUs. Add one with `ray start --address`"
            raise TokendynoError(f"No node of the cluster {cause}.")
        if unknown:
            self._say(f"Planning without {len(unknown)} busy nodes. They join in later if they are of a planned kind.")
        seats.is_planning = False
        return list(surveyed)

    def _mention_absent_kinds(self, tasks: list[Task], stored: list[Result], kinds: list[Kind]) -> None:
        def work(result: Result) -> str:
            setup, origin = replace(result.setup, threads=None, device=None), result.provenance
            return digest(result.model, setup, result.workload, origin.commit, origin.model_revision)

        fresh = {work(task.result) for task in tasks if not task.result.trials}
        begun = [result for result in stored if work(result) in fresh]
        if absent := sorted({result.machine for result in begun if not any(kind.measured(result) for kind in kinds)}):
            self._say(
                f"Some setups began on {' and '.join(absent)}, and the cluster has no such node now. "
                "They start again as new results."
            )
