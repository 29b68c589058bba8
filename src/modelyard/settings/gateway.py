"""Settings of the HTTP API and the console."""

from modelyard.settings.sections import Section


class GatewaySettings(Section):
    pass
