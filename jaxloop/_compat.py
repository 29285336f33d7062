"""The released rules that depend on what a subclass overrides. Everywhere else, abilities are declared."""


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


def iter_only_returns_self(iterator: object) -> bool:
    """Whether `iter(iterator)` continues where it is. Some loaders are their own iterator, but restart in `__iter__`.

    Both kinds return `self`, and a trial call would restart the loader, so only the method's code tells them apart:
    a plain `return self` uses no attribute and no global.
    """
    method = getattr(type(iterator), "__iter__", None)
    code = getattr(method, "__code__", None)
    return code is None or not code.co_names


def has_global_position(dataset: object, state: object) -> bool:
    """Whether it is Grain's `ElasticIterator`, which cannot declare that it counts the rows of all processes.

    It does so over a `MapDataset`. Over an `IterDataset`, its state is that of this process's shards.
    """
    return type(dataset).__name__ == "ElasticIterator" and isinstance(state, dict) and "global_next_index" in state


def unsaved_generator(dataset: object) -> object:
    """Returns the `generator` of torchdata's loader. Its state misses a draw from that, which alters later epochs."""
    return getattr(dataset, "generator", None) if type(dataset).__module__.startswith("torchdata.") else None
