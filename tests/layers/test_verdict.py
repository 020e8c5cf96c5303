from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit.layers import verdict
from labkit.layers.evidence import Evidence
from labkit.layers.result import Kernel
from tests.layers.made_up import CEILINGS, MiB


def kernel(seconds, flops, nbytes, calls=1, **more):
    return Kernel("k", "ATen", "", calls, seconds, int(flops), int(nbytes), **more)


def judge(seconds, *kernels, ceilings=CEILINGS, **more):
    return verdict.judge(
        Evidence(seconds, kernels, ceilings, operators=sum(k.calls for k in kernels), **more)
    )


TINY_LOOP = kernel(0.02, 4e4, 48e4, calls=10_000)
PRODUCT = kernel(0.025, 2e9, 12e6)
STREAM = kernel(0.04, 1e7, 300e6)


@pytest.mark.parametrize(
    ("seconds", "kernels", "bound"),
    [
        (0.015, [TINY_LOOP], "overhead"),  # the profiler made the kernels look longer than the call
        (0.026, [PRODUCT], "compute"),
        (0.041, [STREAM], "memory"),
        (0.066, [PRODUCT, STREAM], "memory"),
        (0.030, [PRODUCT, TINY_LOOP], "compute"),
        (0.100, [PRODUCT], "overhead"),
        (0.100, [], "overhead"),
    ],
)
def test_the_largest_share_wins(seconds, kernels, bound):
    found = judge(seconds, *kernels)
    assert found.verdict == bound
    assert found.evidence and found.advice


def test_a_cache_moves_the_ridge():
    """Five FLOPs a byte is too few for main memory, and plenty for the cache."""
    assert judge(1.0, kernel(1.0, 5 * 512 * MiB, 512 * MiB)).verdict == "memory"
    assert judge(1.0, kernel(1.0, 5 * 512 * MiB, 512 * MiB, calls=128)).verdict == "compute"


def test_unknown_arithmetic_is_judged_by_elimination():
    slow = judge(0.5, kernel(0.5, 0, 300e6, exact=False))
    assert slow.verdict == "compute" and "elimination" in slow.evidence[0]
    assert judge(0.04, kernel(0.04, 0, 300e6, exact=False)).verdict == "memory"
    assert judge(0.5, kernel(0.5, 0, 100, exact=False)).verdict == "compute"
    assert judge(50e-6, kernel(50e-6, 0, 100, exact=False)).verdict == "overhead"
    assert judge(50e-6, kernel(50e-6, 0, 50_000, exact=False)).verdict == "compute"


def test_page_faults_are_not_mistaken_for_arithmetic():
    fresh = kernel(0.2, 1e7, 300e6, exact=False, allocated_bytes=150_000_000)
    assert judge(0.2, fresh, page_faults=None).verdict == "compute"
    found = judge(0.2, fresh, page_faults=150_000)
    assert found.verdict == "memory"
    assert "150,000 page faults" in " ".join(found.evidence) and "out=" in found.advice[0]


def test_a_disturbed_timing_is_not_mistaken_for_overhead():
    assert judge(0.1, PRODUCT, most_overhead=0.001).verdict == "compute"


def test_a_close_call_is_said():
    assert "close call" in judge(0.05, PRODUCT, replace(STREAM, seconds=0.026)).evidence[-1]
    assert "close call" not in " ".join(judge(0.026, PRODUCT).evidence)


def test_advice_fits_the_evidence():
    gpu = replace(CEILINGS, device=torch.device("cuda"))
    assert "CUDA graph" in " ".join(judge(0.1, TINY_LOOP, ceilings=gpu).advice)
    assert "inference_mode" in " ".join(judge(0.1, TINY_LOOP, saved_bytes=16).advice)
    assert "strided" in " ".join(judge(0.04, STREAM, layouts={"strided": 10}).advice)
    assert "compile" not in " ".join(judge(0.1, replace(TINY_LOOP, library="Inductor")).advice)


SECONDS = st.floats(1e-9, 10)
KERNELS = st.builds(
    kernel,
    SECONDS,
    st.integers(0, 10**12),
    st.integers(0, 10**10),
    st.integers(1, 10**5),
    exact=st.booleans(),
)


@given(SECONDS, st.lists(KERNELS, max_size=4))
def test_shares_are_a_whole(seconds, kernels):
    found = judge(seconds, *kernels)
    assert sum(found.shares.values()) == pytest.approx(1)
    assert min(found.shares.values()) >= 0
    assert found.shares[found.verdict] == max(found.shares.values())


def advice(*args, **more):
    return " ".join(judge(*args, **more).advice)


def test_the_evidence_is_what_decided():
    faulting = judge(0.2, kernel(0.2, 7e9, 170e6, allocated_bytes=150_000_000), page_faults=150_000)
    assert faulting.verdict == "memory" and "they decide the verdict" in faulting.evidence[1]
    assert "FLOP/B" not in " ".join(faulting.evidence)
    cached = judge(1.0, kernel(1.0, 5 * 512 * MiB, 512 * MiB, calls=128, dtype="float32"))
    assert "k in float32" in cached.evidence[0] and "from a cache" in cached.evidence[0]
    assert "5.00 FLOP/B" in cached.evidence[1] and "below 1.00" in cached.evidence[1]


def test_a_dtype_is_recommended_only_where_it_was_measured_to_be_faster():
    half = replace(CEILINGS, dtype=torch.float16, flops_per_s=1e9)
    emulated = advice(2.5, replace(PRODUCT, seconds=2.5), ceilings=half, other_precision=CEILINGS)
    assert emulated.startswith("Compute in float32") and "Lower" not in emulated
    assert "precision" not in advice(0.026, PRODUCT, other_precision=half) + advice(0.026, PRODUCT)
    assert "Lower the precision to float16" in advice(
        0.026, PRODUCT, other_precision=replace(half, flops_per_s=4e11)
    )
    assert "narrower" not in advice(0.04, replace(STREAM, dtype="float16"))
    assert "narrower" in advice(0.04, replace(STREAM, dtype="float32"))


def test_a_memory_bound_product_far_below_its_roof_gets_the_other_layout():
    at_the_roof = replace(kernel(0.03, 1.5e8, 300e6), name="mm")
    assert "other layout" not in advice(0.03, at_the_roof)
    assert "other layout" in advice(0.09, replace(at_the_roof, seconds=0.09))


def test_no_advice_that_cannot_apply():
    slow = replace(PRODUCT, seconds=0.1)
    assert "channels_last" not in advice(0.1, slow)
    assert "channels_last" in advice(0.1, replace(slow, name="convolution"))
    assert "channels_last" not in advice(0.1, replace(slow, name="convolution"), layouts={"channels-last": 1})
    assert "inference_mode" not in advice(0.1, TINY_LOOP, saved_bytes=16, training=True)
    assert "compile" not in advice(0.1, TINY_LOOP, may_compile=False)


PLUS_ONE = kernel(0.02, 2**24, 128 * MiB, allocated_bytes=64 * MiB)


@pytest.mark.parametrize(("seconds", "fault_s"), [(0.02, 1e-6), (0.02, None), (2.0, 1e-7)])
def test_page_faults_on_half_of_the_bytes_are_named_whatever_the_clock_says(seconds, fault_s):
    ceilings = replace(CEILINGS, page_fault_s=fault_s)
    found = judge(seconds, replace(PLUS_ONE, seconds=seconds), ceilings=ceilings, page_faults=16_385)
    assert "16,385 page faults" in " ".join(found.evidence) and found.advice[0].startswith("Reuse memory")
    assert "page fault" not in " ".join(judge(0.02, PLUS_ONE, ceilings=ceilings, page_faults=3).evidence)


@pytest.mark.parametrize("cache_bytes", [32 * MiB, 0])
def test_data_comes_from_a_cache_only_if_one_can_hold_it(cache_bytes):
    ceilings = replace(CEILINGS, ladder=((4 * MiB, 100e9), (64 * MiB, 20e9), (256 * MiB, 10e9)))
    fact = judge(0.02, PLUS_ONE, ceilings=ceilings, cache_bytes=cache_bytes).evidence[0]
    assert "cache" not in fact and "at the 20.0 GB/s that was measured on 64 MiB" in fact


@pytest.mark.parametrize("call_s", [2e-5, 0.015])
@pytest.mark.parametrize("disturbed", [False, True])
def test_a_tiny_product_that_waited_for_its_threads_is_still_overhead(call_s, disturbed):
    stalled = kernel(0.013, 2 * 64 * 16 * 16, 9216, dispatches=3)
    ceilings = replace(CEILINGS, disturbed=disturbed)
    assert judge(call_s, stalled, ceilings=ceilings, disturbed=disturbed).verdict == "overhead"


def test_a_verdict_on_a_busy_machine_stands_only_if_a_quiet_one_would_give_it_too():
    low = replace(CEILINGS, disturbed=True)
    assert judge(0.026, PRODUCT, ceilings=low, disturbed=True).verdict == "compute"
    assert judge(0.041, STREAM, ceilings=low, disturbed=True).verdict == "memory"
    by_its_time = judge(0.5, kernel(0.5, 0, 300e6, exact=False), disturbed=True)
    assert by_its_time.verdict == "unresolved" and "compute-bound or memory-bound" in by_its_time.evidence[0]
    near_the_ridge = kernel(0.05, 12 * 300e6, 300e6)
    assert judge(0.05, near_the_ridge, disturbed=True).verdict == "compute"
    assert judge(0.05, near_the_ridge, ceilings=low, disturbed=True).verdict == "unresolved"
