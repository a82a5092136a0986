"""/v1/responses. Start at adapter.py.

request.py, items.py and tools.py are its body. history.py and toolbox.py translate that into a chat with functions, and
output.py has the items of the reply. stored/ has the routes, and keeps responses in the store.
"""

from headway.api.openai.responses.adapter import ResponsesAdapter

__all__ = ["ResponsesAdapter"]
