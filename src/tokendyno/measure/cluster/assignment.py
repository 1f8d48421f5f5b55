"""Which kind of machine runs which setup."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from tokendyno.measure.cluster.kinds import Kind
from tokendyno.measure.estimate import estimate_memory
from tokendyno.measure.plan import Planner, Task
from tokendyno.measure.survey import Offer
from tokendyno.records.identity import digest


class Choice(NamedTuple):
    """One way to run what was asked."""

    kind: Kind
    task: Task
    begun: int = 0  # the trials that a resumed sweep need not run again


def choices_by_request(
    surveys: list[list[tuple[Kind, Offer]]], labels: Mapping[Kind, str], planner: Planner
) -> list[list[Choice]]:
    """For each combination in the sweep's lists, the task that it becomes on each kind."""
    offers: dict[str, dict[Kind, Offer]] = defaultdict(dict)
    for survey in surveys:
        for kind, offer in survey:
            by_kind = offers[digest(offer.given, offer.checkpoint.revision, offer.asked)]
            if kind not in by_kind or (by_kind[kind].settled.unsupported and not offer.settled.unsupported):
                by_kind[kind] = offer._replace(device=replace(offer.device, hardware=kind.hardware))
    requests: dict[object, list[Choice]] = defaultdict(list)
    for key, by_kind in offers.items():
        for kind in sorted(by_kind, key=labels.__getitem__):
            for task in planner.tasks(by_kind[kind], labels[kind]):
                requests[key, task.job.workload].append(Choice(kind, task))
    return list(requests.values())


def one_kind_each(requests: list[list[Choice]], seats: Callable[[Kind], int]) -> list[Choice]:
    """Where it can run; where it began; where it fits; on a GPU; and then where the fewest setups wait for a seat."""
    chosen: list[Choice] = []
    taken: set[str] = set()
    load = Counter[Kind]()

    def preference(choice: Choice) -> tuple[float, ...]:
        kind, task, begun = choice
        fits = estimate_memory(task.job.setup, task.job.workload, task.model, kind.hardware).fits
        is_chosen = task.result.id in taken  # several combinations may settle to one setup
        wait = (load[kind] + 1) / seats(kind)
        return bool(task.unsupported), not is_chosen, -begun, fits is False, not kind.hardware.accelerator, wait

    for choices in requests:
        chosen.append(best := min(choices, key=preference))
        if best.task.result.id not in taken and not best.task.unsupported:
            taken.add(best.task.result.id)
            load[best.kind] += best.begun < len(best.task.trials)
    return chosen
