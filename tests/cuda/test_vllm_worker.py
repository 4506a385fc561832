"""vLLM computes on a stream of its own, which the connector's copies must follow."""

import time

import numpy as np

from tensorferry import Store, cuda
from tensorferry.cuda.copies import on_host
from tests.cuda.machine import Stall, on_gpu
from tests.integrations.vllm_engine import Engine, request


def test_saves_and_loads_wait_for_the_models_stream_and_steps_do_not(gpu, closing):
    store, runtime, streams = closing(Store(capacity="16MiB")), cuda.runtime(), [None]
    options = {
        "store": store.address,
        "place": on_gpu,
        "mark": lambda: runtime.record(streams[0]),
    }
    saver, loader = (closing(Engine(**options)) for _ in range(2))
    computed = on_gpu(np.full((16, 4, 2, 4), 7, np.int32))

    with Stall() as model:
        streams[0] = model.stream
        saver.admit(request(), 17)
        saver.start_step({"r": 18})
        runtime.memcpy(saver.caches[0].keys[0], computed, stream=model.stream)
        saver.end_step()
        time.sleep(0.2)  # For a save that does not wait.
        saver.step()
        assert saver.pool.held
    saver.settle()

    with Stall() as model:  # An earlier step still writes the blocks that the load is given.
        streams[0] = model.stream
        runtime.memcpy(loader.caches[0].keys[1], computed, stream=model.stream)
        assert loader.admit(request()) == 16
        loader.step()
        time.sleep(0.2)
        loader.step()
        assert not loader.outcomes
    assert loader.received() == "done"
    loaded = [np.unique(on_host(keys)[loader.table[:4]]).tolist() for keys in loader.caches[0].keys]
    assert loaded == [[7], [0]]
