"""Adding what an n-gram memory recalls to the residual streams."""
