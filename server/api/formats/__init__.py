"""The JSON of replies and of stream events, for each generation route."""
