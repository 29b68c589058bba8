"""The whole chain on a model of real size, with no network."""
