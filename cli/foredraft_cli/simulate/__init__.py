"""`foredraft simulate`: the real placement and scaling policy, with a cost model in place of the engine."""
