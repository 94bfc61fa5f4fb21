"""Parts of a matmul that suit any architecture."""
