"""Hides what may be a secret in a setting: by its name, by its looks, or because the environment holds it as one.

It errs on the side of hiding. Nothing of a hidden value is kept, since a short one could be found from its hash.
"""

import os
import re
import shlex
from collections.abc import Sequence

HIDDEN = "<hidden>"

# These count anywhere in a name, as in "PGPASSWORD", and hide numbers too.
_SURE = re.compile(r"passw|passphrase|passcode|secret|credential|authoriz|(api|access|private|licen[sc]e)_?key")
# These count as whole words. "key" and "token" also count at the end of one, as in "hftoken".
_LIKELY = re.compile(
    r"(\w*(key|token)|o?auth|authentication|bearer|cert|cookie|cred|dsn|header|jwt|login|otp|pass|pat|pin"
    r"|pwd?|salt|sas|session|sig|signature|webhook)s?"
)
# Before "key" or "token", these make an ordinary setting of it.
_ORDINARY = re.compile(
    r"bos|cls|eos|eot|mask|pad|sep|special|start|stop|end|unk|max|min|n|num|per|total|p?rng|random|seed"
    r"|image|input|label|metric|output|sort|target|text"
)
_NUMBER = re.compile(r"[-+]?[\d_]*\.?\d+(e[-+]?\d+)?[kMBT]?|true|false|none|null", re.IGNORECASE)
_HASH_NAME = re.compile(r"checksum|commit|digest|hash|md|revision|sha")

_ASSIGNMENT = re.compile(
    r"""--([\w.-]+)['",]*[ =]+"""  # `--name value`
    r"""|[(\[]\\?['"]([\w.-]+)\\?['"], *"""  # `("name", value)` or `["name", value]`
    r"""|(?<![\w.-])([\w.-]+)\\?['"]?\]?\s*[=:]\s*"""  # `name=value` or `"name": value`
)
_FIRST_VALUE = re.compile(r"[^\s,;&)}]{0,40}")
_INTRODUCTION = re.compile(r"\b(bearer|basic|login) +|-----BEGIN|://[^?#\s]*[?#]", re.IGNORECASE)
_RANDOM_LEAST_LENGTH = 16
_VARIABLE_LEAST_LENGTH = 8
_PIN_LEAST_DIGITS = 4
_MOST_CHARACTERS = 10_000


def is_secret(name: str, value: object) -> bool:
    """Whether the name says so. It includes those of its parents, as in "headers.Authorization"."""
    if value is None or isinstance(value, bool):
        return False
    words = _words_of(name)
    if _SURE.search("_".join(words)):
        return True
    telling = [index for index in range(len(words)) if _tells(words, index)]
    if not telling:
        return False
    text = str(value)
    if not _NUMBER.fullmatch(text):
        return not os.path.exists(text)
    # `key_size` and `tokens` are counts, but `pin` is none.
    is_the_thing_itself = telling[-1] == len(words) - 1 and not words[-1].endswith(("keys", "tokens"))
    return is_the_thing_itself and text.isdigit() and len(text) >= _PIN_LEAST_DIGITS


def hidden_in(text: str, name: str = "") -> str:
    """Returns a setting's text without its secrets. After the name of one, all the rest is hidden."""
    if len(text) > _MOST_CHARACTERS:
        return f"<{len(text):,} characters>"
    for secret in _in_environment():
        text = text.replace(secret, HIDDEN)
    end = _end_of_harmless_start(text)
    user = _user_in(text)
    if user and user.start < end <= user.stop:
        text = text[: user.start] + HIDDEN
    else:
        shown = text[:end] + (HIDDEN if end < len(text) else "")
        text = _without(shown, user) if user and user.stop < end else shown
    if any(map(_HASH_NAME.fullmatch, _words_of(name))) and re.fullmatch("[0-9a-f]+", text):
        return text
    return re.sub(r"[\w+-]+", lambda match: HIDDEN if _looks_random(match[0]) else match[0], text)


def command_line(parts: Sequence[str]) -> str:
    """Joins the parts of a `python` command as a shell would need them."""
    script = 1
    while script < len(parts) and parts[script].startswith("-"):
        script += 2 if parts[script] in ("-W", "-X") else 1
    shown = [_shown("", part) for part in parts[: script + 1]]
    if script < len(parts) and re.fullmatch("-[A-Za-z]*c", parts[script - 1]):
        shown[-1] = HIDDEN  # It is code.
    return " ".join([*shown, *_shown_arguments(parts[script + 1 :])])


def _shown_arguments(arguments: Sequence[str]) -> list[str]:
    shown = []
    flag = ""
    for index, argument in enumerate(arguments):
        follows_secret_flag = index and arguments[index - 1] == flag and _hides(flag, argument)
        # A secret may begin with a dash too.
        is_flag = argument.startswith("--") or (argument.startswith("-") and not follows_secret_flag)
        if is_flag:
            flag, equals, value = argument.partition("=")
            shown.append(_shown("", flag) + (f"={_shown(flag, value)}" if equals else ""))
        else:
            shown.append(_shown(flag, argument))
    return shown


def _shown(flag: str, value: str) -> str:
    text = HIDDEN if _hides(flag, value) else hidden_in(value, flag)
    return text if text == HIDDEN else shlex.quote(text)


def _hides(flag: str, value: str) -> bool:
    """A flag of one letter has no name to go by."""
    if re.fullmatch("-[A-Za-z]", flag):
        return not (_NUMBER.fullmatch(value) or re.fullmatch("-[A-Za-z]", value) or os.path.exists(value))
    return is_secret(flag, value)


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _tells(words: list[str], index: int) -> bool:
    word = words[index]
    if not _LIKELY.fullmatch(word):
        return False
    is_qualified = index > 0 and _ORDINARY.fullmatch(words[index - 1])
    return not (is_qualified and word.removesuffix("s") in ("key", "token"))


def _end_of_harmless_start(text: str) -> int:
    """Returns where the first secret, or a URL's query, may begin."""
    introduced = _INTRODUCTION.search(text)
    end = introduced.end() if introduced else len(text)
    for match in _ASSIGNMENT.finditer(text, 0, end):
        if is_secret(match[1] or match[2] or match[3], _FIRST_VALUE.findall(text, match.end())[0]):
            return match.end()
    return end


def _user_in(text: str) -> range:
    """Returns where a URL's user and password are. A password may hold any character, so they end at the last `@`."""
    before = text.rpartition("@")[0]
    if ":" not in before or before.startswith("hf://"):  # There, the `@` names a revision.
        return range(0)
    start = before.index("://") + 3 if "://" in before else before.index(":") + 1
    return range(start, len(before))


def _without(text: str, user: range) -> str:
    """What may have been part of a path leaves a mark."""
    is_plain = text[: user.start].endswith("://") and "/" not in text[user.start : user.stop]
    return text[: user.start] + ("" if is_plain else f"{HIDDEN}@") + text[user.stop + 1 :]


def _looks_random(text: str) -> bool:
    """Names are made of words. A key changes between digits, capitals and small letters every few characters."""
    for run in re.findall(r"[A-Za-z\d]+", text):
        pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)
        if len(run) >= _RANDOM_LEAST_LENGTH and len(run) < 3 * len(pieces):
            return True
    return False


def _in_environment() -> list[str]:
    secrets = []
    for name, value in os.environ.items():
        if name.upper().endswith(("KEY", "TOKEN", "SECRET", "PASSWORD")) and len(value) >= _VARIABLE_LEAST_LENGTH:
            secrets.append(value)
    return secrets
