import random

import pytest

import graphdsl as dml
from tests.onnx.conformance import (
    MARKER,
    NEAR_MISS,
    PAGE,
    cases,
    listed_refusals,
    refusal,
    support_table,
)

SHARDS = 16


def check(names, device):
    """Each test passes, or is refused for the reason in the list."""
    listed, surprises = listed_refusals(), {}
    for name in names:
        try:
            outcome = refusal(cases()[name], device)
        except (AssertionError, dml.GraphDSLError) as error:
            outcome = repr(error)
        # The list is the reference's. Fused attention rounds less often, and can land closer.
        is_closer = listed.get(name) == NEAR_MISS and not outcome and device.name != "reference"
        if outcome != listed.get(name) and not is_closer:
            surprises[name] = outcome or "passes"
    assert surprises == {}


def seeded_share(count):
    return random.Random(0).sample(sorted(cases().keys() - listed_refusals().keys()), count)


@pytest.mark.slow
def test_the_node_tests_agree_with_the_list_and_the_docs():
    """These are one test so that only one of several workers has to compute the cases."""
    assert listed_refusals().keys() <= cases().keys()
    assert len(cases()) - len(listed_refusals()) >= 1700
    assert PAGE.read_text().partition(MARKER)[2].lstrip() == support_table()
    check([*listed_refusals(), *seeded_share(200)], dml.Device("reference"))


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_node_test_on_the_cpu(shard):
    check(list(cases())[shard::SHARDS], dml.Device("cpu"))


@pytest.mark.exhaustive
def test_every_node_test_on_the_reference():
    check(cases(), dml.Device("reference"))


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(4))
def test_a_share_of_the_node_tests_with_cuda(cuda_device, shard):
    check(seeded_share(160)[shard::4], cuda_device)
