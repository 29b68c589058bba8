"""Settings of ratings and retirement."""

from modelyard.settings.sections import Section


class ArenaSettings(Section):
    pass
