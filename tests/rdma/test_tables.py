"""Tables of copies, as SGLang's hand-off sends them, over RDMA."""

# ruff: noqa: F401
import pytest

from tests.transfer.tables.test_endpoint import (
    pair,
    test_a_request_that_ends_during_its_transfer_gets_no_byte_and_others_go_on,
    test_only_the_tables_bytes_arrive_and_both_sides_name_the_transport,
)

pytestmark = pytest.mark.rdma
