"""States, pure train steps, and the one loop that runs them."""
