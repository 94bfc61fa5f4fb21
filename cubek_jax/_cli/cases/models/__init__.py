"""These cases combine several operations, as a model does."""
