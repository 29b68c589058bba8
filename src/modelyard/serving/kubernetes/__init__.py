"""The back ends that serve in Kubernetes, and what they share: the API, names, pods, status."""
