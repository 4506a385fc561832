"""Data-parallel ranks that take, settle, die and restart in any order, on the dispatcher alone."""

import itertools
import random

import pytest

from tensorferry import Finished
from tensorferry.node.queues.dispatch import Dispatcher
from tensorferry.node.queues.ledger import Ledger
from tensorferry.queue.protocol import BatchSpec, Column, Requester, Settings


class Consumer:
    def __init__(self, number, rank, born):
        self.number, self.rank, self.born = number, rank, born
        self.held, self.steps, self.finished = [], {}, False  # Each step has when it was taken.


class Job:
    def __init__(self, seed, sampling):
        self.chance = chance = random.Random(seed)
        self.ledger = Ledger(Settings(("t",), None, None, 1000))
        self.dispatcher, self.clock = Dispatcher(self.ledger), itertools.count()
        ranks, replicas = chance.choice([(2, 1), (2, 1), (3, 1), (2, 2), (1, 2)])
        self.spec = BatchSpec("t", ("x",), 2, dp_size=ranks, replicas=replicas, **sampling)
        self.consumers = [self.start(rank) for rank in range(ranks) for _ in range(replicas)]
        self.failed, self.acknowledged = set(), set()
        self.has_had_an_end = False
        self.put()

    def start(self, rank):
        return Consumer(number := next(self.clock), rank, number)

    def put(self):
        count, self.ledger.next_pack = self.chance.randint(1, 9), self.ledger.next_pack + 1
        lengths = [self.chance.randint(0, 5) if self.spec.budget else 1 for _ in range(count)]
        self.ledger.add([Column("x", [count], [1], lengths)], self.ledger.next_pack, None, 0)

    def take(self, consumer, wait_for_ranks):
        requester = Requester(consumer.number, consumer.number, consumer.rank)
        try:
            delivery = self.dispatcher.take(self.spec, requester, wait_for_ranks=wait_for_ranks)
        except Finished:
            if wait_for_ranks and not consumer.held:
                assert self.ledger.tasks["t"].owed == 0, "Finished, while rows may still return"
            consumer.finished = self.has_had_an_end = True
            return
        if delivery:
            assert delivery.step not in consumer.steps
            assert set().union(*delivery.places.packs) <= self.ledger.packs.keys()
            consumer.held.append(delivery)
            consumer.steps[delivery.step] = next(self.clock)

    def ack(self, consumer):
        self.dispatcher.ack(delivery := consumer.held.pop(0))
        self.acknowledged.update(delivery.places.rows)

    def restart(self, consumer):
        self.failed.update(delivery.step for delivery in consumer.held)
        self.dispatcher.end_holder(consumer.number, consumer.held)
        self.consumers[self.consumers.index(consumer)] = self.start(consumer.rank)

    def act(self):
        chance = self.chance
        consumer, action = chance.choice(self.consumers), chance.random()
        if action < 0.4 and not consumer.finished:
            self.take(consumer, chance.random() < 0.5)
        elif action < 0.7 and consumer.held:
            self.ack(consumer)
        elif 0.7 <= action < 0.74 and consumer.held and not consumer.finished:
            self.failed.add((delivery := consumer.held.pop()).step)
            del consumer.steps[delivery.step]
            self.dispatcher.fail(delivery, None)
        elif 0.74 <= action < 0.78 and consumer.held and not consumer.finished:
            del consumer.steps[(delivery := consumer.held.pop()).step]
            self.dispatcher.abandon(delivery)
        elif 0.78 <= action < 0.88:
            self.restart(consumer)
        elif 0.88 <= action < 0.92 and not self.ledger.finished:
            self.put()
        elif action >= 0.92:
            self.ledger.finished = True

    def run_to_the_end(self, *, leave=False):
        """At uneven speeds, down to one rank after the other. No consumer asks after Finished."""
        self.ledger.finished, consumers = True, list(self.consumers)
        # If one rank ran to the end before and the rest do now, and exit, the job is complete.
        leave = leave and not self.has_had_an_end
        speeds = {consumer: self.chance.choice([1, 3, 100]) for consumer in consumers}
        for _ in range(10_000):
            if not (busy := [c for c in consumers if c.held or not c.finished]):
                return consumers
            [consumer] = self.chance.choices(busy, [speeds[c] for c in busy])
            if consumer.held:
                self.ack(consumer)
            else:
                self.take(consumer, self.chance.random() < 0.5)
            if leave and consumer.finished:
                self.dispatcher.end_holder(consumer.number, [])
        pytest.fail("a rank hangs")

    def check_that_no_row_is_left(self):
        assert (self.ledger.rows, self.acknowledged) == ({}, set(range(self.ledger.next_row)))


def disturbed_jobs():
    others = [{"at_least": 1}, {"balance_by": "x", "budget": 5}]
    for seed in range(1000):
        job = Job(seed, {} if seed < 600 else others[seed % 2])
        for _ in range(job.chance.randint(1, 60)):
            job.act()
        yield seed, job


@pytest.mark.parametrize("leave", [False, True])
def test_ranks_that_all_restart_at_any_point_get_the_same_steps(leave):
    for seed, job in disturbed_jobs():
        for consumer in job.chance.sample(job.consumers, len(job.consumers)):
            job.restart(consumer)
        first, *others = job.run_to_the_end(leave=leave)
        assert all(list(other.steps) == list(first.steps) for other in others), seed
        job.check_that_no_row_is_left()
        for consumer in job.consumers:
            job.dispatcher.end_holder(consumer.number, [])
        assert job.ledger.packs == {}, seed


def test_a_rank_that_restarts_alone_gets_each_step_that_another_takes_after_that():
    for seed, job in disturbed_jobs():
        consumers = job.run_to_the_end()
        job.check_that_no_row_is_left()
        for one, other in itertools.permutations(consumers, 2):
            since = {step for step, when in other.steps.items() if when > one.born}
            assert since - job.failed <= one.steps.keys(), seed
