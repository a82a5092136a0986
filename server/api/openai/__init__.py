"""OpenAI's protocols, each with its body and its adapter: completions, chat completions and responses.

Start at completions.py, the shortest. The other files hold what the three share, and the routes about the model.
"""
