"""Parts that suit any kernel on any architecture."""
