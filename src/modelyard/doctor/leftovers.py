"""Finds what other installations have in this one's store and namespace."""

from dataclasses import dataclass

from modelyard.serving.backends import open_serving
from modelyard.settings import Settings
from modelyard.state.adoptions import is_installation_id
from modelyard.stores.opening import open_store


@dataclass(frozen=True)
class Leftovers:
    installation: str
    services: list[str]
    """The id of each one's submission."""
    artifacts: list[str]

    def __str__(self) -> str:
        named = f" ({', '.join(self.services[:10])})" if self.services else ""
        return (
            f"The installation {self.installation} has {_count(self.services, 'service')}{named} "
            f"and {_count(self.artifacts, 'artifact')} here."
        )


async def find_leftovers(settings: Settings, own: str) -> list[Leftovers]:
    async with open_serving(settings, own) as serving, open_store(settings, own) as store:
        owners = await serving.installations() | await store.installations()
    found = []
    for other in sorted(filter(is_installation_id, owners - {own})):
        async with open_serving(settings, other) as serving, open_store(settings, other) as store:
            services = sorted(each.id.key for each in await serving.services())
            found.append(Leftovers(other, services, sorted(await store.keys())))
    return [each for each in found if each.services or each.artifacts]


def _count(things: list[str], noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"
