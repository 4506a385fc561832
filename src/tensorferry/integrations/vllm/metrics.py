"""The connector's counters, in vLLM's log and among its Prometheus metrics."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

# Each metric's help text. vLLM sums them over the ranks.
COUNTERS = {
    "offers": "Requests whose blocks were offered to a decode engine",
    "unclaimed_offers": "Offers that expired or failed",
    "sent_bytes": "Bytes that decode engines fetched",
    "fetches": "Requests whose blocks came from a prefill engine",
    "failed_fetches": "Fetches that were refused or failed",
    "fetched_bytes": "Bytes fetched from prefill engines",
    "fetch_seconds": "Time that the fetches took",
    "loaded_tokens": "Tokens loaded from the prefix cache",
    "failed_loads": "Loads that found less than was matched",
    "saved_tokens": "Tokens saved to the prefix cache",
    "failed_saves": "Saves that the store did not take",
    "dropped_saves": "Saves that were left out because earlier ones had not ended",
}


class Stats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {}
        for name, meaning in COUNTERS.items():
            counter = self._counter_cls(f"vllm:tensorferry_{name}", meaning, self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[engine, name] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[engine_idx, name].inc(value)
