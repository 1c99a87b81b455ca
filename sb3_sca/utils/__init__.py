"""General-purpose helpers that don't depend on the method."""
