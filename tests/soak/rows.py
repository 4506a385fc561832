"""A queue's traffic. It lives on its site's first node. Rows are put, scored and trained."""

import numpy as np

import tensorferry as tf
from tests.soak.actor import payload
from tests.soak.clients import Client

QUEUE, TASKS = "soak", ["score", "train"]


class QueueClient(Client):
    def __init__(self, **options):
        super().__init__(**options)
        self.expected += (tf.Finished,)
        self._queue = None

    def step(self):
        if self._queue is None:
            try:
                self._queue = tf.Queue(self.store(self.any_node()), QUEUE)
            except tf.Missing:  # Its node has not yet joined a new directory.
                assert self.clustered
                return False
        return self.use(self._queue)


class Producer(QueueClient):
    def use(self, queue):
        names = [f"{self.name}-{self.serial}-{n}" for n in range(4)]
        words = [payload(name, self.random.randrange(1, 9000)) for name in names]
        life = self.lives()["node0"]
        queue.put({"name": names, "words": words}, timeout=0.5)
        self.store(0).flush()
        if self.lives()["node0"] == life:
            self.note("put", *names)
        return True


class Consumer(QueueClient):
    def use(self, queue):
        task = TASKS[self.serial % 2]
        fields = ["name", "words", "score"] if task == "train" else ["name", "words"]
        with queue.take(task, fields, size=8, timeout=0.1) as batch:
            names = batch["name"]
            for name, words in zip(names, batch["words"], strict=True):
                assert np.array_equal(words, payload(name, len(words))), f"{name} has wrong bytes"
            scores = [f"score of {name}" for name in names]
            if task == "score":
                queue.put({"score": scores}, rows=batch.rows, timeout=0.5)
            else:
                assert batch["score"] == scores
            if self.random.random() < 0.05:
                batch.release()
            elif task == "train":
                self.note("trained", *names)
        return True
