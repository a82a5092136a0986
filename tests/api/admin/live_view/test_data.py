"""The timeline that the live view polls."""

from fastapi.testclient import TestClient
from serving import wait_until
from timelines import MARKUP, TIMELINE, sent_by, states, timeline, tracks

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.http.keys import Keys


def test_the_data_says_that_the_model_is_loading():
    reply = TestClient(create_app(AsyncLLMEngine(EngineConfig()), Keys([], None), 30)).get(TIMELINE)
    assert (reply.status_code, reply.json()["state"]) == (200, "loading")


def test_a_key_sees_only_its_own_requests(server, start):
    start("of ops", priority=7)
    start("of web", "web")
    assert {"of ops", "of web"} <= tracks(server).keys()
    seen = timeline(server, "web")
    assert {track["key"] for track in seen["requests"]} == {MARKUP}
    assert 7 not in [lane["priority"] for lane in seen["priorities"]]
    assert seen["left_out"] == 0


def test_tracks_follow_priorities_and_outcomes(server, start):
    start("holds both", n=2)
    wait_until(lambda: tracks(server)["holds both"]["completion_tokens"] > 9)
    start("promoted", priority=3)
    hung_up = start("hung up", priority=3)
    start("late", priority=3, scheduling_params={"max_queue_ms": 1})
    wait_until(lambda: tracks(server)["late"]["outcome"])
    assert states(server, "holds both") == ["waiting", "running"]
    server.http.patch("/scheduler/requests?request_id=promoted", json={"priority": -3})
    wait_until(lambda: states(server, "holds both")[-1] == "partly_preempted")
    hung_up.close()
    server.http.delete("/scheduler/requests?request_id=promoted")
    wait_until(lambda: states(server, "holds both")[-1] == "running" and tracks(server)["hung up"]["outcome"])
    endings = {label: (track["priority"], track["outcome"]) for label, track in tracks(server).items()}
    assert (
        endings.items() >= {"promoted": (-3, "cancelled"), "hung up": (3, "abandoned"), "late": (3, "refused")}.items()
    )


def test_tokens_are_counted_as_the_metrics_count_them(server, start):
    before = timeline(server)["tokens_generated"]
    server.complete(sent_by("ops", "x" * 5000), n=3, max_tokens=5, ignore_eos=True)
    assert tracks(server)["x" * 100]["completion_tokens"] == 15
    assert timeline(server)["tokens_generated"] == before + 15 == server.metric("generation_tokens_total")
    start("unfinished")
    wait_until(lambda: timeline(server)["tokens_generated"] > before + 15)


def test_polling_logs_nothing(server, start):
    server.complete(sent_by("ops", "the last line"))
    wait_until(lambda: "the last line" in server.log)
    log = server.log
    assert server.http.get("/ui").is_success
    assert timeline(server)["state"] == "ready"
    assert server.log == log
