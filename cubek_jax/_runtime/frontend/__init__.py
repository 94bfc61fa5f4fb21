"""The public functions use this package before they bind a primitive."""
