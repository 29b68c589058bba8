"""The serving back end of a cluster: each inference service is a KServe InferenceService."""
