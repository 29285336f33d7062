"""Finds the action to which a saved state belongs, after the script may have been edited."""

import collections
from collections.abc import Mapping, Sequence

Identity = Sequence[str | int]
"""What an action's state is about, which must be equal; and a checksum of its settings, which tells like ones apart."""


def saved_names(saved: Mapping[str, Identity], present: Mapping[str, Identity]) -> dict[str, str]:
    """Returns the name under which each present action was saved, if it was. A name begins with the class."""
    candidates = _by_kind(saved)
    matches = {}
    for kind, names in _by_kind(present).items():
        left = candidates.get(kind, [])
        unmatched = []
        for name in names:
            twin = next((old for old in left if saved[old][1] == present[name][1]), None)
            if twin is None:
                unmatched.append(name)
            else:
                matches[name] = twin
                left.remove(twin)
        if len(unmatched) == len(left):  # Their settings were edited.
            matches.update(zip(unmatched, left, strict=True))
    return matches


def _by_kind(identities: Mapping[str, Identity]) -> dict[tuple[str, str | int], list[str]]:
    groups = collections.defaultdict(list)
    for name, (subject, _) in identities.items():
        groups[name.partition("#")[0], subject].append(name)
    return groups
