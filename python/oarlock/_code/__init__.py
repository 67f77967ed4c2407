"""A task's code: what of it can matter to a result, and how it gets to the ranks."""
