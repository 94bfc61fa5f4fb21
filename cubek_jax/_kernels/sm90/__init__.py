"""Parts that need Hopper's TMA and wgmma."""
