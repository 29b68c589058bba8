"""Settings of S3 and KServe."""

from modelyard.settings.sections import Section


class ClusterSettings(Section):
    pass
