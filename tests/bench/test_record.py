import pytest

from headway.bench.record import BenchRecord, summarize
from headway.bench.settings import RequestClass

CHAT = RequestClass("chat", 1, 8, 3, ttft_ms=500, tpot_ms=250, total_ms=2000)


def record(tokens_s, end_s=None, status="completed"):
    made = BenchRecord(CHAT, arrival_s=10)
    for token_s in tokens_s:
        made.add_token(10 + token_s)
    if end_s is not None:
        made.end(10 + end_s, status)
    return made


@pytest.mark.parametrize(
    ("tokens_s", "end_s", "status", "met"),
    [
        ([0.5, 0.75, 1], 2, "completed", True),
        ([0.51, 0.6, 0.7], 1, "completed", False),
        ([0.1, 0.4, 0.41], 1, "completed", False),
        ([0.1, 0.2, 0.3], 2.1, "completed", False),
        ([], 0.1, "refused", False),
        ([0.1], 0.2, "failed", False),
        ([], 0.6, "abandoned", False),
        ([0.1], 0.6, "abandoned", None),
    ],
)
def test_request_meets_its_targets_only_if_it_completes_within_all_of_them(tokens_s, end_s, status, met):
    assert record(tokens_s, end_s, status).met is met


def test_open_request_is_late_once_its_first_token_is_overdue():
    assert not record([]).is_late(10.4)
    assert record([]).is_late(10.6)


def test_summary_counts_refusals_as_misses_and_takes_percentiles_by_rank():
    answered = [record([index / 100, index / 100 + 0.125], 1.5) for index in range(1, 101)]
    summary = summarize([*answered, *[record([], 0, "refused")] * 100], duration_s=25)
    assert (summary.sent, summary.completed, summary.refused, summary.failed) == (200, 100, 100, 0)
    assert (summary.ttft_p50_ms, summary.ttft_p90_ms, summary.ttft_p99_ms) == pytest.approx((500, 900, 990))
    assert summary.worst_gap_ms == pytest.approx(125)
    assert (summary.met_share, summary.goodput_per_s) == (0.25, 2)
