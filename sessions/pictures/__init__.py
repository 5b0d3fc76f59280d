"""Pictures: their files, their pixels, and the cells that stand for them among tokens."""
