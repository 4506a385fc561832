"""A prefill engine that spoils the blocks that it offers."""

from tensorferry.integrations import vllm


class TensorferryConnector(vllm.TensorferryConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.tensors = list(kv_caches.values())

    def bind_connector_metadata(self, connector_metadata):
        for offer in connector_metadata.orders.offers.values():
            for tensor in self.tensors:
                tensor[offer.block_ids[0]] = 0
        super().bind_connector_metadata(connector_metadata)
