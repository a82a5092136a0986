"""One model on several processes. Rank 0 is the engine, and the others follow its plans."""
