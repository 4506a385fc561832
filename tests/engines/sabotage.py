"""An engine that spoils the blocks that it has received, in the group that a file names."""

import os
from pathlib import Path

from tensorferry.integrations import vllm


class TensorferryConnector(vllm.TensorferryConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.tensors, self.tables = kv_caches, {}

    def bind_connector_metadata(self, connector_metadata):
        transfers = connector_metadata.transfers
        self.tables |= {fetch.request: fetch.tables for fetch in transfers.fetches}
        self.tables |= {request: load.tables for request, load in transfers.loads.items()}
        super().bind_connector_metadata(connector_metadata)

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        for request in results.finished_recving:
            tables = self.tables.pop(request)
            for group in map(int, Path(os.environ["SPOILED_GROUP_FILE"]).read_text().split()):
                for layer in self._kv_cache_config.kv_cache_groups[group].layer_names:
                    self.tensors[layer][tables[group]] = 0
        return results
