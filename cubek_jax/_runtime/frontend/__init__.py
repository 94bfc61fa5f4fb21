"""What the public functions do before they bind a primitive."""
