"""The entry point that every vLLM process calls, whether or not it uses tensorferry."""

import logging

NAME = "tensorferry"  # Of the weight-transfer backend, and of the load format.


def register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from tensorferry.integrations.vllm import updates
        from tensorferry.integrations.vllm.model_loader import TensorferryModelLoader
    except ImportError as error:  # Raising would stop a vLLM that does not use them.
        return logging.getLogger("vllm.tensorferry").warning("No weight sync: %s", error)
    register_model_loader(NAME)(TensorferryModelLoader)
    module = "tensorferry.integrations.vllm.weight_transfer"
    WeightTransferEngineFactory.register_engine(NAME, module, "TensorferryWeightTransfer")
    updates.install_hooks()
