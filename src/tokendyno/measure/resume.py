"""Finding the stored trials that a sweep need not run again."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from tokendyno.measure.plan import Task
from tokendyno.records import Result
from tokendyno.records.identity import pool_key
from tokendyno.store.store import with_current_name


def without_stored_trials(tasks: list[Task], stored: list[Result], renamed: Mapping[str, str]) -> list[Task]:
    """Missing trials join the newest result of their pool. A setup whose newest run failed is not tried again.

    `renamed` gives the label under which a machine's results are now read.
    """
    pools: dict[str, list[Result]] = defaultdict(list)
    for result in stored:
        if result.trials[-1].stands_for is None:  # a flat row read back has no trials to add to
            pools[pool_key(result)].append(result)
    return [_resumed(task, pools[pool_key(with_current_name(task.result, renamed))]) for task in tasks]


def _resumed(task: Task, pool: list[Result]) -> Task:
    if not pool:
        return task
    newest = pool[-1]
    done = sum(trial.status == "ok" for result in pool for trial in result.trials)
    gave_up = newest.trials[-1].status != "ok"
    return replace(task, result=newest, trials=range(0) if gave_up else task.trials[done:])
