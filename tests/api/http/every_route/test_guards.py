"""API keys and the root path, which apply to every route."""

import httpx
import pytest
from guarded_app import client_without_a_model, messages


def test_key_guards_every_route_but_the_open_ones(server):
    spec = server.http.get("/openapi.json").json()
    paths = {*spec["paths"], *(getattr(route, "path", "/") for route in server.app.routes), "/ui", "/docs", "/nothing"}
    assert {"/openapi.json", "/v1/completions", "/scheduler/requests/{id}"} <= paths
    paths |= {spelling for path in paths - {"/"} for spelling in (f"{path}/", f"/health/%2E%2E{path}")}
    with httpx.Client(base_url=server.url) as stranger:
        for method in ("GET", "HEAD", "POST", "PATCH", "DELETE", "OPTIONS"):
            unguarded = {path for path in paths if stranger.request(method, path).status_code != 401}
            assert unguarded == {"/health", "/ping", "/ready", "/metrics", "/ui", "/docs", "/"}
    assert spec["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    assert spec["paths"]["/load"]["get"]["security"] == [{"key": []}]
    assert spec["paths"]["/health"]["get"]["security"] == []


@pytest.mark.parametrize("sent", ["Bearer sk-SECRE", "Bearer sk-SECRET1", "Bearer", "Basic sk-SECRET", "sk-SECRET"])
def test_nearly_right_key_is_refused_and_not_logged(server, lines, sent):
    assert server.complete({"Authorization": sent}).status_code == 401
    assert messages(lines()) == ["POST /v1/completions: 401 invalid_api_key"]


@pytest.mark.parametrize("is_stripped", [True, False], ids=["stripped", "kept"])
@pytest.mark.parametrize("prefix", ["/llm", "/a/b", "/v1", "/health"])
async def test_under_a_root_path_routes_answer_and_keys_guard_with_or_without_the_prefix(prefix, is_stripped):
    sent = "" if is_stripped else prefix
    async with client_without_a_model(root_path=prefix) as http:

        async def statuses(**headers):
            paths = "/version", "/v1/models", "/health", "/ui", "/nothing"
            return [(await http.get(sent + path, headers=headers)).status_code for path in paths]

        assert await statuses() == [200, 503, 503, 200, 404]
        assert await statuses(Authorization="") == [401, 401, 503, 200, 401]
        assert (await http.get(f"{sent}/version/")).headers["Location"] == f"http://localhost{prefix}/version"
        assert (await http.get(f"{sent}/", follow_redirects=True)).url.path == f"{prefix}/ui"


async def test_schema_names_the_root_path_and_can_be_withheld():
    async with client_without_a_model(root_path="/llm") as http:
        assert (await http.get("/openapi.json")).json()["servers"] == [{"url": "/llm"}]
    async with client_without_a_model(disable_fastapi_docs=True) as http:
        assert [(await http.get(path)).status_code for path in ("/openapi.json", "/docs")] == [404, 404]
