"""`headway bench`: a load generator for any OpenAI-compatible server. Knows nothing of the engine."""
