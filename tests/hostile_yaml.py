"""YAML that no reader of ours may follow to its end: the text, the line and the refusal."""


def _bomb(first, form):
    aliases = (", ".join([f"*a{n}"] * 9) for n in range(12))
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} {form % each}\n" for n, each in enumerate(aliases, 1)
    )


_MANY = "more than 20,000 keys and values, with the aliases expanded"
_DEEP = "nested more than 20 deep"
HOSTILE = {
    "an alias bomb": (_bomb("x", "[%s]"), 6, _MANY),
    "a merge bomb": (_bomb("{x: 1}", "{<<: [%s]}"), 5, _MANY),
    "a bomb of text": (_bomb("x" * 9000, "[%s]"), 4, "larger than the limit of 1 MiB, with the"),
    "an alias of itself": ("a: &a [*a]", 1, "an alias stands inside its own anchor"),
    "a merge of itself": ("a: &a {<<: *a}", 1, "an alias stands inside its own anchor"),
    "deep brackets": ("a: " + "[" * 100, 1, _DEEP),
    "deep indents": ("".join(" " * n + "a:\n" for n in range(100)), 21, _DEEP),
    "deep aliases": ("a: &a " + "[" * 19 + "]" * 19 + "\nb: [*a]", 2, f"{_DEEP}, with the aliases"),
}
