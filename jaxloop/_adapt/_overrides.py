"""What a subclass overrides, and which of its base's promises it therefore no longer makes."""


def overrides(instance: object, base: type, *names: str) -> bool:
    """Whether a subclass, or the instance itself, replaces any of these methods of `base`."""
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in names)


def declared(instance: object, name: str, methods: tuple[str, ...]) -> object:
    """Returns an attribute that describes these methods; None if there is none, or one of them was overridden since.

    A subclass that was written before the attribute existed must not inherit a promise that it does not keep.
    """
    for holder in (instance, *type(instance).__mro__):
        members = getattr(holder, "__dict__", {})
        if name in members:
            return getattr(instance, name)
        if any(method in members for method in methods):
            return None
    return None
