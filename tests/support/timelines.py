"""Asks the live view's test server for its timeline, as one of its keys."""

MARKUP = "<img src=x onerror=alert(1)><b>é</b>"
TIMELINE = "/scheduler/timeline"
ENDLESS = {"prompt": "Hi", "max_tokens": 250_000, "ignore_eos": True}


def sent_by(name, label=None):
    return {"Authorization": f"Bearer sk-{name}"} | ({"X-Request-Id": label.encode()} if label else {})


def timeline(server, key="ops"):
    return server.http.get(TIMELINE, params={"window_s": 300}, headers=sent_by(key)).json()


def tracks(server, key="ops"):
    return {track["request_id"]: track for track in timeline(server, key)["requests"]}


def states(server, label):
    return [phase["state"] for phase in tracks(server)[label]["phases"]]


def open_labels(server):
    return [track["request_id"] for track in timeline(server)["requests"] if not track["outcome"]]
