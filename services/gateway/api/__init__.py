"""The gateway's handlers. A handler's docstring is its entry in the OpenAPI document."""
