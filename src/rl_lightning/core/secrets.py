"""Recognising passwords and keys, so that none is stored or printed."""

import re

_NAME = (
    r"pass(word|wd|phrase|code)|pwd|secrets?|credentials?|authorization|auth|bearer|cookies?"
    r"|(api|access|secret|private|licen[cs]e|account|auth|app|client|subscription)[_ -]?keys?"
    r"|(api|access|auth|secret|session|refresh|bearer|bot|hf|github|client)[_ -]?token"
)
# A name ends with such a word, unlike `password_file`. A `pad_token` is no secret.
_SECRET_NAME = re.compile(rf"(^|[\W_])({_NAME})$|^(token|pass)$", re.IGNORECASE)
_IN_TEXT = re.compile(
    r"://[^/\s:@]*:(?!\d+/)([^\s]+)@"  # scheme://user:PASSWORD@host
    rf"|(?:^|[?&;_\s])(?:{_NAME.replace('(', '(?:')}|token|sig|signature)=([^\s&;'\"]+)",
    re.IGNORECASE,
)
_SHORTEST = 4  # hiding a shorter text everywhere would garble messages
_known: set[str] = set()


def names_secret(name: object) -> bool:
    """Return whether a name is that of a password, a token or a key."""
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))))


def is_secret(name: object, value: object) -> bool:
    """Return whether an argument is a secret, or a text with one. `redacted` then hides it."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    is_pin = type(value) is int and str(name).lower().endswith(("password", "passcode"))
    if (is_pin or isinstance(value, str)) and value and names_secret(name):
        found = [str(value)]
    else:
        matches = _IN_TEXT.finditer(value) if isinstance(value, str) else ()
        found = [match[match.lastindex or 0] for match in matches]
    _known.update(each for each in found if len(each) >= _SHORTEST)
    return bool(found)


def redacted(text: str) -> str:
    """Return the text without the secrets seen so far, nor any password in an address."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(://[^/\s:@]*:)\S+@", r"\1***@", text)
