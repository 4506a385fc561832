"""Says how many rows are set aside for a task, and why."""

from collections import Counter

from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.records import Row


def describe_set_aside(ledger: Ledger, task: str, fields: int) -> str:
    """Empty if none are. `fields` is the mask of those that the task takes."""
    bit = ledger.tasks[task].bit
    rows = [
        row
        for row in ledger.find(ledger.set_aside_ids)
        if row.set_aside & bit and not row.in_flight & bit
    ]
    if not rows:
        return ""
    failed = {row.id: name for row in rows if (name := _failed_task(ledger, row))}
    failed |= {row.group.id: failed[row.id] for row in rows if row.group and row.id in failed}

    def cause(row: Row) -> str:
        if name := failed.get(row.group.id if row.group else row.id):
            whose = ", or a row of their group did" if row.group else ""
            return f"reached max_tries={ledger.max_tries} in task {name!r}{whose}"
        has_gap = row.group and row.group.joined != ledger.settings.group_size
        if row.group and (has_gap or not fields & ~row.fields):
            return "had an incomplete group"
        return "lacked a field, since another task's drop_last left them out"

    causes = "; ".join(f"{count:,} {why}" for why, count in Counter(map(cause, rows)).items())
    return (
        f"{len(rows):,} {'row was' if len(rows) == 1 else 'rows were'} set aside for task "
        f"{task!r}: {causes}. queue.failed() lists them, to retry or drop."
    )


def _failed_task(ledger: Ledger, row: Row) -> str | None:
    tries = row.tries or {}
    spent = (name for name, t in ledger.tasks.items() if tries.get(t.bit, 0) >= ledger.max_tries)
    return next(spent, None)
