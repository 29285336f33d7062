"""The released rules that depend on what a subclass overrides. Everywhere else, abilities are declared."""


def overrides(instance: object, base: type, *names: str) -> bool:
    """Whether a subclass, or the instance itself, replaces any of these methods of `base`."""
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in names)
