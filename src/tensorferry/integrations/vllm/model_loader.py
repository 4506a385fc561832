"""`--load-format tensorferry`: an engine starts from a published version, with no checkpoint."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader import DefaultModelLoader

from tensorferry.integrations.vllm import published, settings
from tensorferry.store.client import Store
from tensorferry.weights.sync import WeightSync


class TensorferryModelLoader(DefaultModelLoader):
    """It replaces just the source of tensors, so vLLM still checks that none is missing."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, model_loader_extra_config={}))
        given = load_config.model_loader_extra_config
        self._source = settings.convert("model_loader_extra_config", given, settings.WeightSource)

    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        source, state = self._source, published.state_of(model_config)
        sync = WeightSync(Store(source.store), source.name)
        with published.open_together(sync, source.version, source.timeout) as weights:
            weights.fetch()
            state.loaded, state.writes = None, state.writes + 1
            yield from weights.items()
            state.loaded = published.Loaded.of(sync, weights)
