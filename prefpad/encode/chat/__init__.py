"""From messages to text through a chat template, with a check of what the template did.

`template` finds the `forms` that a template reads, `trace` follows each piece of a message through it, `check` draws
the conclusions, and `writer` finds what would keep a lost piece. `markers` keeps typed turn markers as text.
"""
