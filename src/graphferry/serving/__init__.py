"""A model as a service. The modules here need the `serve` extra."""
