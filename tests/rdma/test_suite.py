"""The hand-off's own suite, over RDMA. Those that need a second process are in test_faults.py."""

# ruff: noqa: F401
import pytest

from tests.handoff.test_peers import test_a_rank_that_has_delivered_its_share_may_leave
from tests.handoff.test_races import (
    test_blocks_reused_in_the_middle_of_a_copy_never_pass,
)
from tests.handoff.test_streaming import (
    test_a_repeated_write_counts_once,
    test_a_sender_hears_of_a_cancel_or_a_timeout,
    test_an_abort_after_half_the_layers_is_heard_at_once,
    test_asyncio_awaits_and_cancels,
    test_decode_that_has_the_whole_prompt_needs_nothing,
    test_each_layer_is_usable_before_the_next_is_written,
    test_unequal_digests_fail_both_sides,
    test_what_decode_did_not_ask_for_is_not_moved,
    test_writes_may_come_before_the_expect,
)
from tests.handoff.test_tickets import (
    sides,
    test_a_fetch_skips_the_prefix_that_decode_has,
    test_a_fetch_waits_for_the_offer_of_a_ticket_made_ahead,
    test_a_genuine_ticket_with_another_prompt_is_refused_and_the_offer_stays,
    test_an_offer_ends_only_when_every_decode_rank_is_finished,
)
from tests.kv.test_reshard import (
    test_encoded_blocks_move_whole_and_only_once_all_their_tokens_are_ready,
    test_two_heads_reach_four_ranks_as_0_0_1_1,
)

pytestmark = pytest.mark.rdma
