"""The Python that runs inside fork servers and ranks. `docs/fork-server.md` explains how it fits together."""
