"""`Checkpointer`, and what it is made of."""
