"""A table that `simulate` made, whose metadata names its columns and its domain."""

import json

from distampi.core.errors import LogError
from distampi.core.spaces import Domain
from distampi.logs.parts import Part
from distampi.logs.settings import Reading

KEY = b"distampi"
_SHAPING = ("domain", "periodic", "integer", "categorical", "horizon", "action_space", "labels")


def settings_for(part: Part, settings: Reading) -> Reading:
    """Add what the table says of itself, unless the settings or its columns say otherwise."""
    if KEY not in part.metadata or settings.state or settings.action:
        return settings
    try:
        told = json.loads(part.metadata[KEY])
        domain, roles = Domain(**told.pop("domain")), Reading(**told)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LogError(f"The metadata of {part} is damaged: {error}. Name `state`.") from None
    if not {*roles.state, *roles.action} <= set(part.names):  # type: ignore[misc]
        return settings
    settings = settings.replace(state=roles.state, action=roles.action)
    if any(getattr(settings, name) for name in _SHAPING):
        return settings
    if domain.average and not settings.gamma:  # a log needs a discount instead, and says so
        return settings
    return settings.replace(
        domain=domain.replace(gamma=settings.gamma or domain.gamma, average=False)
    )
