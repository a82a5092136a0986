"""An MCP server on standard input and output, with one tool for an agent to call."""

import json
import sys

TOOL = {
    "name": "tide",
    "description": "Tells the time of high tide in a harbour.",
    "inputSchema": {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]},
}


def result_of(method: str, params: dict) -> dict | None:
    if method == "initialize":
        about = {"name": "sea", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"High tide in {params['arguments']['harbour']} is at noon."}]}
    return {"tools": [TOOL]} if method == "tools/list" else None


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = result_of(message["method"], message.get("params", {}))
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "No such method"}}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | reply), flush=True)
