"""`Sampler`: how a task's rows are cut into batches."""

from dataclasses import dataclass

from tensorferry.arguments import integer
from tensorferry.queue.checks import check_name
from tensorferry.queue.protocol import MAX_RANKS


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Rows come in order of their ids. The options combine.

    `groups` takes whole groups only. With `dp_size`, one step is shared out among that many ranks,
    and each of a rank's `replicas`, which has a Queue of its own, gets the same rows. `balance_by`
    names a field whose lengths are evened out over the ranks. `budget` limits each rank's total of
    those lengths. `drop_last` skips a short last step.
    """

    groups: bool = False
    dp_size: int = 1
    dp_rank: int = 0
    replicas: int = 1
    balance_by: str | None = None
    budget: int | None = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        dp_size = integer("dp_size", self.dp_size, 1, MAX_RANKS)
        vars(self).update(
            groups=bool(self.groups),
            dp_size=dp_size,
            dp_rank=integer("dp_rank", self.dp_rank, 0, dp_size - 1),
            replicas=integer("replicas", self.replicas, 1, MAX_RANKS),
            drop_last=bool(self.drop_last),
        )
        if self.balance_by is not None:
            vars(self).update(balance_by=check_name("balance_by", self.balance_by))
        if self.budget is not None:
            vars(self).update(budget=integer("budget", self.budget, 1, 1 << 62))
            if self.balance_by is None:
                raise ValueError("A budget needs balance_by, the field whose lengths it counts.")
