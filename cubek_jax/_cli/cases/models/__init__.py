"""Cases that hold several operations, as a model does."""
